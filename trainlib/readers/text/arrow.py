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
_PLACE = re.compile(r"(?P<name>.+?)(?::(?:(?P<subset>[\w.-]+):)?(?P<split>\w+))?")


def find_dataset(path: str) -> datasets.Dataset | None:
    """None if `path` is neither a folder nor like a name on the Hub."""
    if not (place := _PLACE.fullmatch(path)):
        return None
    name, split = place["name"], place["split"] or "train"
    folder = Path(name).expanduser()
    is_a_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not folder.parent.is_dir()
    if not folder.is_dir() and not is_a_name:
        return None
    try:
        if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
            found = datasets.load_from_disk(str(folder))
        else:
            found = datasets.load_dataset(str(folder) if folder.is_dir() else name, place["subset"])
    except Exception as error:  # The network, the name and the access can each fail in many ways.
        cause = " ".join(str(error).splitlines()[:2]) or type(error).__name__
        raise UserError(f"{path} is no file, and datasets cannot load it: {cause}") from None
    splits = {"train": found} if isinstance(found, datasets.Dataset) else found
    if split not in splits:
        raise UserError(
            f"{name} has no split '{split}'. It has: {', '.join(splits)}. Write NAME:SPLIT, or "
            "NAME:SUBSET:SPLIT."
        )
    return splits[split].with_format(None)


def parquet_rows(file: Path) -> Iterator[tuple[str, Any]]:
    try:
        table = pyarrow.parquet.ParquetFile(file)
        features = datasets.Features.from_arrow_schema(table.schema_arrow)
        rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
        yield from numbered_rows(map(features.decode_example, rows), features)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {file} as Parquet: {error}") from None


def numbered_rows(rows: Any, features: datasets.Features) -> Iterator[tuple[str, Any]]:
    for number, row in enumerate(rows, 1):
        yield f"row {number}", _without_fillers(row, features)


def _without_fillers(value: Any, feature: Any) -> Any:
    """Arrow gives each object every key of its column, so a call has all tools' arguments."""
    if isinstance(feature, dict) and isinstance(value, dict):
        present = {key: item for key, item in value.items() if item is not None}
        return {key: _without_fillers(item, feature[key]) for key, item in present.items()}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_without_fillers(item, feature.feature) for item in value]
    return value
