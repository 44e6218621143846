"""What every kind of source is read into: the images of a split, not yet opened."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from trainlib.readers.labels import clean

Source = str | bytes  # An image file's path, or its content.
Row = tuple[str, str, str | None, str]  # A file's path, name, label and fault.


@dataclass
class Index:
    files: list[str]  # For messages and predictions.
    labels: list[str | None]
    paths: Sequence[str]  # Empty for an image that is no file of its own,
    packed: Any = None  # but lies in this Arrow column of bytes.
    packs: Sequence[Path] = ()  # The Parquet, Arrow or IDX files that hold the rows,
    part: str = ""  # and which of their rows and columns these are.
    order: Sequence[str] = ()  # That of the classes, if the source has one.
    has_label_cells: bool = False  # The labels are free text, and no folders or declared classes.
    faults: dict[int, str] = field(default_factory=dict)  # Why a row cannot be used.

    @classmethod
    def of_files(cls, rows: list[Row], *, has_label_cells: bool = False) -> "Index":
        """Sorted, so that the order on the disk does not count."""
        rows = sorted(rows, key=lambda row: (clean(row[1]), row[2] or ""))
        paths, files, labels, faults = map(list, zip(*rows, strict=True))
        by_row = {row: fault for row, fault in enumerate(faults) if fault}
        return cls(files, labels, paths, has_label_cells=has_label_cells, faults=by_row)

    def source(self, row: int) -> Source:
        return self.paths[row] or self.packed[row].as_py()

    @cached_property
    def name_hashes(self) -> list[bytes]:
        """Of each image's label and name, wherever it lies. Ask only once the labels are final."""
        pairs = zip(self.labels, self.files, strict=True)
        names = (clean(f"{label}/{file.rpartition('/')[2]}") for label, file in pairs)
        return [hashlib.sha256(name.encode(errors="replace")).digest() for name in names]


@dataclass(frozen=True)
class Labels:
    """Where a table's labels are to be looked for."""

    column: str | None
    needed: bool  # Not for predictions.
    classes: frozenset[str] = frozenset()  # Those of training, where its folders have given them.


def checksum_of(source: Source) -> bytes:
    """16 bytes that identify the image's own."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).digest()[:16]
    with Path(source).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()[:16]
