"""Work out what `data.path` points at."""

import re
from difflib import get_close_matches
from pathlib import Path

import datasets

from trainlib import UserError

from .decode import SUFFIXES
from .folders import has_split_folders, read_folders, walk, without_notes
from .label_files import read_label_file
from .listing import Listing, split_named
from .packed import IDX_IMAGES, from_datasets, read_hub, read_idx, read_parquet

_TABLES = (".csv", ".tsv", ".txt")


def read_source(text: str, label_column: str | None) -> dict[str, Listing]:
    """The splits "train", "val", "test" and any others, or "all" where there are no splits."""
    path = Path(text).expanduser()
    suffix = path.suffix.lower()
    if path.is_dir():
        return _read_folder(path, label_column)
    if not path.exists():
        names = [other.name for other in path.parent.glob("*")]
        near = get_close_matches(path.name, names, n=1, cutoff=0.8)
        is_near = near or ("/" in text and path.parent.is_dir())
        is_local = is_near or suffix in (*_TABLES, ".parquet")
        if not is_local and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text):
            return read_hub(text, label_column)
        hint = f" Did you mean '{path.parent / near[0]}'?" if near else ""
        raise UserError(f"data.path: {text} does not exist.{hint}")
    if suffix in _TABLES:
        return read_label_file(path, label_column)
    if suffix == ".parquet":
        return {"all": read_parquet(path.parent, [path], label_column).popitem()[1]}
    if suffix in SUFFIXES:
        return {"all": Listing.of_files([(path, path.name, None, "")])}
    raise UserError(
        f"data.path: {text} is not a folder, a CSV or TSV file, a Parquet file or an image. "
        "Unpack an archive, save a spreadsheet as CSV, and for IDX files name their folder."
    )


def _read_folder(root: Path, label_column: str | None) -> dict[str, Listing]:
    if (root / "dataset_dict.json").is_file() or any(root.glob("data-*.arrow")):
        try:
            return from_datasets(datasets.load_from_disk(str(root)), root, label_column)
        except OSError as error:
            raise UserError(f"Cannot read the saved dataset {root}: {error}") from None
    files = list(walk(root))
    if any(IDX_IMAGES.search(file.name) for file in files):
        return read_idx(files)
    if parquet := [file for file in files if file.suffix.lower() == ".parquet"]:
        return read_parquet(root, parquet, label_column)

    # Label files beside the images count, unless the folders already say split and class.
    tables = [file for file in files if file.parent == root and file.suffix.lower() in _TABLES[:2]]
    named = {split: file for file in tables if (split := split_named(file.stem))}
    paths = [file.relative_to(root).parts for file in without_notes(files)]
    if "train" in named and not has_split_folders(paths):
        read = [read_label_file(file, label_column, split) for split, file in named.items()]
        return {split: listing for each in read for split, listing in each.items()}
    if len(tables) == 1 and len({parts[:-1] for parts in paths}) == 1:
        return read_label_file(tables[0], label_column)
    return read_folders(root, files)
