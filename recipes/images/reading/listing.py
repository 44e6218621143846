"""What every kind of source is read into: the images of a split, not yet opened."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets
import pyarrow

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".ppm", ".pgm", ".bmp"),
    *(".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
)
_UNSUPPORTED = (".heic", ".heif", ".dng", ".cr2", ".nef", ".arw", ".svg", ".pdf", ".dcm", ".psd")
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_SPLITS = {
    "train": ("train", "training", "trn"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval"),
    "test": ("test", "testing", "t10k"),
}
# What R, pandas, SQL, spreadsheets and people write where there is no value.
NO_VALUE = re.compile(r"(?i:#?n/?a|<na>|nan|null|\\n|#(value|ref|div/0)!|#name\?)|None|[-?]+|\[\]")


Row = tuple[Path, str, str | None, str]  # A file's path, name, label and fault.


@dataclass(frozen=True)
class Labels:
    column: str | None
    needed: bool  # Not for predictions.
    classes: frozenset[str] = frozenset()  # Those of training, where its folders have given them.


@dataclass
class Listing:
    images: datasets.Dataset  # One column, "image": "bytes" or a "path".
    files: list[str]  # For messages and predictions.
    labels: list[str | None]
    order: Sequence[str] = ()  # That of the classes, if the source has one.
    paths: Sequence[Path] = ()  # Of the images that are files of their own.
    packs: Sequence[Path] = ()  # The Parquet, Arrow or IDX files that hold the rows,
    part: str = ""  # and which of their rows and columns these are.
    faults: dict[int, str] = field(default_factory=dict)  # Known without opening the image.
    has_label_cells: bool = False  # The labels are free text, and no folders or declared classes.

    @classmethod
    def of_files(cls, rows: list[Row], *, has_label_cells: bool = False) -> "Listing":
        """Sorted, so that the order on the disk does not count."""
        rows = sorted(rows, key=lambda row: (clean(row[1]), row[2] or ""))
        # As bytes, since Arrow refuses a name that is not UTF-8.
        names = pyarrow.array([os.fsencode(row[0]) for row in rows], pyarrow.binary())
        column = pyarrow.StructArray.from_arrays([names], ["path"])
        images = datasets.Dataset(pyarrow.table({"image": column}), fingerprint="files")
        faults = {index: row[3] for index, row in enumerate(rows) if row[3]}
        files, labels = [row[1] for row in rows], [row[2] for row in rows]
        paths = [row[0] for row in rows]
        return cls(
            images, files, labels, paths=paths, faults=faults, has_label_cells=has_label_cells
        )

    @cached_property
    def name_hashes(self) -> list[bytes]:
        """Of each image's label and name, wherever it lies. Ask only once the labels are final."""
        pairs = zip(self.labels, self.files, strict=True)
        names = (clean(f"{label}/{file.rpartition('/')[2]}") for label, file in pairs)
        return [hashlib.sha256(name.encode(errors="replace")).digest() for name in names]

    def cells(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        return [cell or {} for cell in self.images[list(indices)]["image"]]


def clean(text: str) -> str:
    """One spelling for an accented letter: macOS stores it as two characters."""
    return unicodedata.normalize("NFC", text).strip()


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES + _UNSUPPORTED)


def split_named(name: str) -> str | None:
    """ "val" for Valid, validation_set or val2017, and None for test_tube."""
    fillers = ("", "set", "data", "images", "imgs", "split", "seg", "labels", "list")
    name = unicodedata.normalize("NFKC", name)
    words = [
        word
        for word in re.split(r"[\W_]+", re.sub(r"\d+$", "", name.lower()))
        if word not in fillers
    ]
    word = words[0].removesuffix("set") if len(words) == 1 else None
    return next((split for split, names in _SPLITS.items() if word in names), None)


def is_misspelt_split(name: str) -> bool:
    """True for trian, tr or NA, and False for a split of the user's own, such as test_night."""
    usual, word = [each for names in _SPLITS.values() for each in names], name.lower()
    if word == "all" or split_mentioned(word):
        return False
    similar = [each for each in usual if len(word) <= len(each) + 1]
    is_cut = any(each.startswith(word) for each in usual)
    return is_cut or bool(NO_VALUE.fullmatch(name) or get_close_matches(word, similar, cutoff=0.66))


def split_mentioned(name: str) -> str | None:
    """For data files such as data/test-00000-of-00002.parquet: the last word that names a split."""
    words = reversed(re.split(r"[\W_]+", name))
    return next(filter(None, map(split_named, words)), None)
