"""Work out what `data.path` points at."""

import logging
import re
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

import datasets

from trainlib import UserError

from .columns import spreadsheet_error
from .folders import read_folders, walk, without_notes
from .label_files import read_label_files
from .label_search import TABLES, label_the_rest, read_tables
from .listing import SPREADSHEETS, SUFFIXES, Labels, Listing, split_mentioned
from .packed import IDX_IMAGES, from_datasets, read_hub, read_idx, read_parquet

log = logging.getLogger("trainlib")


def read_source(text: str, labels: Labels, split_folders: bool | None) -> dict[str, Listing]:
    """The splits "train", "val", "test" and any others, or "all" where there are no splits."""
    path = Path(text).expanduser()
    suffix = path.suffix.lower()
    if path.is_dir():
        return _read_folder(path, labels, split_folders)
    if not path.exists():
        names = [other.name for other in path.parent.glob("*")]
        near = get_close_matches(path.name, names, n=1, cutoff=0.8)
        is_near = near or ("/" in text and path.parent.is_dir())
        is_local = is_near or suffix in (*TABLES, *SPREADSHEETS, ".parquet")
        if not is_local and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text):
            return read_hub(text, labels)
        hint = f" Did you mean '{path.parent / near[0]}'?" if near else ""
        raise UserError(f"data.path: {text} does not exist.{hint}")
    if suffix in TABLES:
        return read_label_files({"all": path}, labels)
    if suffix in SPREADSHEETS:
        raise spreadsheet_error(path)
    if suffix == ".parquet":
        return read_parquet(path.parent, {"all": [path]}, labels)
    if suffix in SUFFIXES:
        return {"all": Listing.of_files([(path, path.name, None, "")])}
    raise UserError(
        f"data.path: {text} is not a folder, a CSV or TSV file, a Parquet file or an image. "
        "Unpack an archive, save labels as CSV, and for IDX files name their folder."
    )


def _read_folder(root: Path, labels: Labels, split_folders: bool | None) -> dict[str, Listing]:
    saved = {file.parent.name: str(file.parent) for file in root.glob("*/data-*.arrow")}
    try:
        if (root / "dataset_dict.json").is_file() or any(root.glob("data-*.arrow")):
            return from_datasets(datasets.load_from_disk(str(root)), root, labels)
        if saved:
            return from_datasets(
                {n: datasets.load_from_disk(at) for n, at in sorted(saved.items())}, root, labels
            )
    except OSError as error:
        raise UserError(f"Cannot read the saved dataset {root}: {error}") from None
    files = list(walk(root))
    images: list[Path] = []
    others: list[Path] = []  # Most files are images, so the rest is looked through apart.
    for file in files:
        (images if file.suffix.lower() in SUFFIXES else others).append(file)
    if any(IDX_IMAGES.search(file.name) for file in others):
        return read_idx(files)

    parquet: dict[str, list[Path]] = {}
    for file in others:
        if file.suffix.lower() == ".parquet":
            split = split_mentioned(str(file.relative_to(root))) or "all"
            parquet.setdefault(split, []).append(file)
    with suppress(*[UserError] if images else []):  # Beside images, it may be something else.
        if parquet:
            return read_parquet(root, parquet, labels)
    if labels.needed and (listed := read_tables(root, others, images, labels)):
        return listed
    listings = read_folders(root, files, split_folders)
    notes = sorted(set(others) - set(without_notes(others)))
    if labels.needed:
        notes = label_the_rest(root, listings, notes, labels)
    if notes:
        log.info(f"Passing over {len(notes)} file(s) of text or tables, such as {notes[0]}.")
    return listings
