"""The rows of what `datasets` reads: Parquet, a dataset's folder, or its name on the Hub.

JSON and CSV files are not left to it, since it guesses types: "007" becomes 7, and a date a time.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet

from trainlib.errors import UserError

# NAME, NAME:SPLIT or NAME:SUBSET:SPLIT
_PLACE = re.compile(r"(?s)^(.*?)(?::(?:([\w.-]+):)?(\w+))?$")


def find_dataset(path: str) -> datasets.Dataset | None:
    """Return a dataset's split, or None if `path` is neither a folder nor like a Hub name."""
    name, subset, split = _PLACE.findall(path)[0]
    split = split or "train"
    folder = Path(name).expanduser()
    is_a_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not folder.parent.is_dir()
    if not folder.is_dir() and not is_a_name:
        return None
    try:
        # In memory, a dataset would have no files to take its checksum from.
        if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
            found = datasets.load_from_disk(str(folder), keep_in_memory=False)
        else:
            found = datasets.load_dataset(folder.as_posix(), subset or None, keep_in_memory=False)
    except Exception as error:  # The network, the name and the access can each fail in many ways.
        raise UserError(f"{path} is no file, and datasets cannot load it: {error!r:.300}") from None
    splits = {"train": found} if isinstance(found, datasets.Dataset) else found
    if split not in splits:
        raise UserError(
            f"{name} has no split '{split}'. It has: {', '.join(splits)}. Write NAME:SPLIT, or "
            "NAME:SUBSET:SPLIT."
        )
    return splits[split].with_format(None)


def parquet_rows(file: Path) -> Iterator[Any]:
    try:
        table = pyarrow.parquet.ParquetFile(file)
        features = datasets.Features.from_arrow_schema(table.schema_arrow)
        for batch in table.iter_batches(256):
            for row in batch.to_pylist():
                yield without_fillers(features.decode_example(row), features)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {file} as Parquet: {error}") from None


def without_fillers(value: Any, feature: Any) -> Any:
    """Drop the nulls with which Arrow gives each object every key of its column."""
    if isinstance(feature, dict) and isinstance(value, dict):
        return {k: without_fillers(v, feature[k]) for k, v in value.items() if v is not None}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [without_fillers(item, feature.feature) for item in value]
    return value
