"""Images that are packed into larger files: Parquet, Arrow, the Hub, and MNIST's IDX."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from trainlib.errors import UserError
from trainlib.readers.images.index import Index, Labels
from trainlib.readers.images.label_files import (
    FILE_COLUMNS,
    LABEL_COLUMNS,
    SPLIT_COLUMNS,
    find_column,
)
from trainlib.readers.labels import clean, split_mentioned, split_named

IDX_IMAGES = re.compile(r"images[-.]idx3-ubyte(\.gz)?$", re.IGNORECASE)


def read_parquet(root: Path, by_split: dict[str, list[Path]], labels: Labels) -> dict[str, Index]:
    splits = {}
    for split, files in by_split.items():
        names = [str(file) for file in files]
        try:
            if sum(file.stat().st_size for file in files) < 200e6:  # Needs no cache folder.
                tables = [pyarrow.parquet.ParquetFile(name).read() for name in names]
                splits[split] = datasets.Dataset(pyarrow.concat_tables(tables))
            else:
                splits[split] = datasets.Dataset.from_parquet(names)
        except (pyarrow.ArrowException, OSError, datasets.exceptions.DatasetsError) as error:
            raise UserError(f"Cannot read {', '.join(names[:3])} as Parquet: {error}") from None
    return from_datasets(splits, root, labels, by_split)


def read_hub(name: str, labels: Labels) -> dict[str, Index]:
    try:
        splits = datasets.load_dataset(name)
    except Exception as error:  # The network, the name and the access can each fail in many ways.
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise UserError(f"data.path: {name} is no file, and the Hub says: {cause}") from None
    return from_datasets(splits, Path(), labels)


def from_datasets(
    splits: Any, root: Path, labels: Labels, files: Mapping[str, list[Path]] | None = None
) -> dict[str, Index]:
    """`files` are where each split came from, if it is held in memory."""
    splits = splits if isinstance(splits, Mapping) else {"all": splits}
    packs = {
        name: [Path(file["filename"]) for file in rows.cache_files] or (files or {}).get(name, [])
        for name, rows in splits.items()
    }
    if len(splits) == 1:  # A column may say which split each row is in.
        (rows,) = splits.values()
        at = find_column(rows.column_names, SPLIT_COLUMNS)
        values = [] if at is None else [str(value) for value in rows[rows.column_names[at]][:]]
        usual = {value: split_named(value) for value in set(values)}
        if any(usual.values()):
            places: dict[str, list[int]] = {}
            for row, value in enumerate(values):
                places.setdefault(usual[value] or value, []).append(row)
            splits = {name: rows.select(places[name]) for name in sorted(places)}
            packs = dict.fromkeys(splits, *packs.values())
    indexes: dict[str, Index] = {}
    for name, rows in splits.items():
        split = split_named(name) or name
        index = _index(rows.with_format(None), name, root, labels, packs[name])
        indexes[name if split in indexes else split] = index
    return indexes


def _column(rows: Any, kind: type, names: tuple[str, ...]) -> str | None:
    """The column with one of the names, preferably of that type; or else the one of that type."""
    typed = [name for name, feature in rows.features.items() if isinstance(feature, kind)]
    for among in (typed, [] if typed and kind is datasets.Image else rows.column_names):
        if (index := find_column(among, names)) is not None:
            return str(among[index])
    return str(typed[0]) if len(typed) == 1 else None


def _index(rows: Any, split: str, root: Path, labels: Labels, packs: list[Path]) -> Index:
    columns = rows.column_names
    at_image = _column(rows, datasets.Image, ("image", "img", *FILE_COLUMNS[:-2]))
    at_label = labels.column or _column(rows, datasets.ClassLabel, LABEL_COLUMNS)
    if at_image is None:
        raise UserError(f"'{split}' has no 'image' among its columns: {', '.join(columns)}.")
    is_expected = labels.needed and (labels.column or split in ("train", "all"))
    if at_label not in columns and is_expected and len(columns) > 1:
        raise UserError(
            f"Which column holds the label? Set data.label_column to one of: {', '.join(columns)}."
        )

    column = rows.select_columns([at_image]).with_format("arrow")[:][at_image]
    packed, given = _bytes_and_names(column, at_image)
    files = [name or f"{split}/{row}" for row, name in enumerate(given)]
    paths = [
        "" if length else str(root / (name or "").replace("\\", "/"))
        for name, length in zip(
            given, pyarrow.compute.binary_length(packed).to_pylist(), strict=True
        )
    ]

    values = rows[at_label][:] if at_label in columns else [None] * len(rows)
    order = [clean(name) for name in getattr(rows.features.get(at_label), "names", ())]
    if any(isinstance(value, list | dict) for value in values[:1]):
        raise UserError(f"The column '{at_label}' must hold one label for each image.")
    names = [_label(value, order) for value in values]
    part = f"{split}: {at_image}"
    return Index(files, names, paths, packed, packs, part, order, has_label_cells=not order)


def _bytes_and_names(column: Any, title: str) -> tuple[Any, list[str | None]]:
    """An image column holds each image's bytes, its file's name, or both."""
    if pyarrow.types.is_struct(column.type):
        parts = dict(zip(column.type.names, column.flatten(), strict=True))
    elif "string" in str(column.type) or "binary" in str(column.type):
        parts = {"path" if "string" in str(column.type) else "bytes": column}
    else:
        raise UserError(f"The column '{title}' holds {column.type}, not image files or paths.")
    nothing = pyarrow.nulls(len(column), pyarrow.binary())
    packed, names = parts.get("bytes", nothing), parts.get("path", nothing)
    return nothing if packed.null_count == len(column) else packed, names.to_pylist()


def _label(value: Any, names: list[str]) -> str | None:
    if value is None or value != value or (names and value < 0):
        return None
    if isinstance(value, float) and value.is_integer():  # pandas does this to a column with gaps.
        value = int(value)
    return names[value] if names else clean(str(value)) or None


def read_idx(files: list[Path]) -> dict[str, Index]:
    """Each images file goes with the labels file of the same name. Either may be gzipped."""
    by_name = {str(file).lower().removesuffix(".gz"): file for file in files}
    indexes: dict[str, Index] = {}
    for name, file in by_name.items():
        if not IDX_IMAGES.search(name):
            continue
        partner = re.sub(r"images([-.])idx3", r"labels\1idx1", name)
        if partner not in by_name:
            raise UserError(f"{file} has no {Path(partner).name} beside it.")
        (count, height, width), pixels = _idx(file, 3)
        (labelled,), labels = _idx(by_name[partner], 1)
        if labelled != count:
            raise UserError(f"{file} holds {count} images, but there are {labelled} labels.")
        if (split := split_mentioned(file.name) or "all") in indexes:
            raise UserError(f"Name one of the sets of IDX files, such as {file.parent}.")
        head, size = f"P5 {width} {height} 255\n".encode(), height * width  # That makes it a PGM.
        images = pyarrow.array([head + pixels[i * size : (i + 1) * size] for i in range(count)])
        names = [f"{split}/{i}" for i in range(count)]
        indexes[split] = Index(names, [*map(str, labels)], [""] * count, images, [file])
    return indexes


def _idx(file: Path, dimensions: int) -> tuple[tuple[int, ...], bytes]:
    try:
        content = file.read_bytes()
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", content)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise UserError(f"Cannot read {file}: {error}.") from None
    values = content[4 * (dimensions + 1) :]
    if magic != 0x800 + dimensions or len(values) != math.prod(shape):
        raise UserError(f"{file} is cut short, or is not an IDX file of bytes.")
    return tuple(shape), values
