"""Images that are packed into larger files: Parquet, Arrow, the Hub, and MNIST's IDX."""

import gzip
import math
import os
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

from trainlib import UserError

from .columns import FILE_COLUMNS, LABEL_COLUMNS, SPLIT_COLUMNS, find_column
from .listing import Labels, Listing, clean, split_mentioned, split_named

IDX_IMAGES = re.compile(r"images[-.]idx3-ubyte(\.gz)?$", re.IGNORECASE)


def read_parquet(root: Path, by_split: dict[str, list[Path]], labels: Labels) -> dict[str, Listing]:
    splits = {}
    for split, files in by_split.items():
        names = [str(file) for file in files]
        try:
            if sum(Path(name).stat().st_size for name in names) < 200e6:  # Needs no cache folder.
                tables = [pyarrow.parquet.ParquetFile(name).read() for name in names]
                splits[split] = datasets.Dataset(pyarrow.concat_tables(tables))
            else:
                splits[split] = datasets.Dataset.from_parquet(names)
        except (pyarrow.ArrowException, OSError, datasets.exceptions.DatasetsError) as error:
            raise UserError(f"Cannot read {', '.join(names[:3])} as Parquet: {error}") from None
    return from_datasets(splits, root, labels, by_split)


def read_hub(name: str, labels: Labels) -> dict[str, Listing]:
    try:
        splits = datasets.load_dataset(name)
    except Exception as error:  # The network, the name and the access can each fail in many ways.
        cause = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise UserError(
            f"data.path: {name} is no file or folder, and the Hub says: {cause}"
        ) from None
    return from_datasets(splits, Path(), labels)


def from_datasets(
    splits: Any, root: Path, labels: Labels, files: Mapping[str, list[Path]] | None = None
) -> dict[str, Listing]:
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
        if any(map(split_named, set(values))):
            usual = {value: split_named(value) or value for value in set(values)}
            values = [usual[value] for value in values]
            places = {
                name: [i for i, v in enumerate(values) if v == name] for name in sorted(set(values))
            }
            splits = {name: rows.select(indices) for name, indices in places.items()}
            packs = dict.fromkeys(splits, *packs.values())
    listings: dict[str, Listing] = {}
    for name, rows in splits.items():
        split = split_named(name) or name
        listing = _listing(rows.with_format(None), name, root, labels)
        listing.packs = packs[name]
        listings[name if split in listings else split] = listing
    return listings


def _column(rows: Any, kind: type, names: tuple[str, ...]) -> str | None:
    """The column with one of the names, preferably of that type; or else the one of that type."""
    typed = [name for name, feature in rows.features.items() if isinstance(feature, kind)]
    for among in (typed, [] if typed and kind is datasets.Image else rows.column_names):
        if (index := find_column(among, names)) is not None:
            return str(among[index])
    return str(typed[0]) if len(typed) == 1 else None


def _listing(rows: Any, split: str, root: Path, labels: Labels) -> Listing:
    columns = rows.column_names
    at_image = _column(rows, datasets.Image, ("image", "img", *FILE_COLUMNS[:-2]))
    at_label = labels.column or _column(rows, datasets.ClassLabel, LABEL_COLUMNS)
    if at_image is None:
        raise UserError(
            f"The '{split}' split has no 'image' among its columns: {', '.join(columns)}."
        )
    is_expected = labels.needed and (labels.column or split in ("train", "all"))
    if at_label not in columns and is_expected and len(columns) > 1:
        raise UserError(
            f"Which column holds the label? Set data.label_column to one of: {', '.join(columns)}."
        )

    column = rows.select_columns([at_image]).with_format("arrow")[:][at_image]
    paths = [None] * len(rows)
    if pyarrow.types.is_struct(column.type):
        if {"path", "bytes"} <= set(column.type.names):
            paths = pyarrow.compute.struct_field(column, "path").to_pylist()
            if pyarrow.compute.struct_field(column, "bytes").null_count == len(rows):
                column = pyarrow.array([{"path": str(root / (path or ""))} for path in paths])
    elif "string" in str(column.type):
        paths = column.to_pylist()
        column = pyarrow.array([{"path": str(root / (p or "").replace("\\", "/"))} for p in paths])
    elif "binary" in str(column.type):
        column = pyarrow.compute.make_struct(column, field_names=["bytes"])
    else:
        raise UserError(f"The column '{at_image}' holds {column.type}, not image files or paths.")
    files = [path or f"{split}/{index}" for index, path in enumerate(paths)]

    values = rows[at_label][:] if at_label in columns else [None] * len(rows)
    order = [clean(name) for name in getattr(rows.features.get(at_label), "names", ())]
    if any(isinstance(value, list | dict) for value in values[:1]):
        raise UserError(f"The column '{at_label}' must hold one label for each image.")
    # A fingerprint spares `datasets` from hashing all the images to make one.
    images = datasets.Dataset(pyarrow.table({"image": column}), fingerprint=split)
    names = [_label(value, order) for value in values]
    part = f"{split}: {at_image}"
    return Listing(
        images, files, names, order, _own_files(column), part=part, has_label_cells=not order
    )


def _own_files(column: Any) -> list[Path]:
    """The files that cells name, where they hold no bytes."""
    if not len(column) or "path" not in column.type.names:
        return []
    paths = pyarrow.compute.struct_field(column, "path")
    if "bytes" in column.type.names:
        lengths = pyarrow.compute.binary_length(pyarrow.compute.struct_field(column, "bytes"))
        paths = paths.filter(pyarrow.compute.equal(lengths.fill_null(0), 0))
    return [Path(os.fsdecode(path or "")) for path in paths.to_pylist()]


def _label(value: Any, names: list[str]) -> str | None:
    if value is None or value != value or (names and value < 0):
        return None
    if isinstance(value, float) and value.is_integer():  # pandas does this to a column with gaps.
        value = int(value)
    return names[value] if names else clean(str(value)) or None


def read_idx(files: list[Path]) -> dict[str, Listing]:
    """Each images file goes with the labels file of the same name. Either may be gzipped."""
    by_name = {str(file).lower().removesuffix(".gz"): file for file in files}
    listings: dict[str, Listing] = {}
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
        if (split := split_mentioned(file.name) or "all") in listings:
            raise UserError(
                f"There are several sets of IDX files. Name one, such as {file.parent}."
            )
        head, size = f"P5 {width} {height} 255\n".encode(), height * width  # That makes it a PGM.
        cells = [{"bytes": head + pixels[i * size : (i + 1) * size]} for i in range(count)]
        images = datasets.Dataset(pyarrow.table({"image": cells}), fingerprint=split)
        names = [f"{split}/{i}" for i in range(count)]
        listings[split] = Listing(images, names, [*map(str, labels)], packs=[file])
    return listings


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
