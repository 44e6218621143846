"""Work out what `data.path` points at, and in a folder, what gives the labels."""

import logging
import re
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import datasets

from trainlib.errors import UserError
from trainlib.readers.files import names_below, prefix_of
from trainlib.readers.image_files import IMAGE_SUFFIXES
from trainlib.readers.images.class_folders import read_class_folders
from trainlib.readers.images.index import Index, Labels
from trainlib.readers.images.label_files import (
    SPREADSHEETS,
    Finder,
    header_and_rows,
    read_label_files,
)
from trainlib.readers.images.packed import (
    IDX_IMAGES,
    from_datasets,
    read_hub,
    read_idx,
    read_parquet,
)
from trainlib.readers.labels import split_mentioned, split_named

log = logging.getLogger("trainlib")

_CSV = (".csv", ".tsv")
_TABLES = (*_CSV, ".txt", *SPREADSHEETS)
# All other files count as images, so that a format which cannot be read is reported.
_NOTES = (
    *_TABLES,
    *(".md", ".json", ".jsonl", ".parquet", ".xml", ".xmp", ".aae", ".yaml", ".yml"),
    *(".html", ".py", ".ipynb", "license", "readme"),
)
# A competition's template for answers lists the test images, with made-up labels.
_TEMPLATE = re.compile(r"(sample|example).?submission|submission.?(format|sample|example)", re.I)
_CONTAINERS = ("images", "imgs", "img")


def read_source(text: str, labels: Labels, split_folders: bool | None) -> dict[str, Index]:
    """The splits "train", "val", "test" and any others, or "all" where there are no splits."""
    path = Path(text).expanduser()
    suffix = path.suffix.lower()
    if path.is_dir():
        return _read_folder(path, labels, split_folders)
    if not path.exists():
        near = get_close_matches(path.name, [other.name for other in path.parent.glob("*")], 1, 0.8)
        is_near = near or ("/" in text and path.parent.is_dir())
        is_local = is_near or suffix in (*_TABLES, ".parquet")
        if not is_local and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text):
            return read_hub(text, labels)
        hint = f" Did you mean '{path.parent / near[0]}'?" if near else ""
        raise UserError(f"data.path: {text} does not exist.{hint}")
    if suffix in _TABLES:
        return read_label_files({"all": path}, labels)
    if suffix == ".parquet":
        return read_parquet(path.parent, {"all": [path]}, labels)
    if suffix in IMAGE_SUFFIXES:
        return {"all": Index([path.name], [None], [str(path)])}
    raise UserError(
        f"data.path: {text} is not a folder, a CSV or TSV file, a Parquet file or an image. "
        "Unpack an archive, save labels as CSV, and for IDX files name their folder."
    )


def _read_folder(root: Path, labels: Labels, split_folders: bool | None) -> dict[str, Index]:
    names = names_below(root)
    images = []
    others = []
    for name in names:
        if name.lower().endswith(IMAGE_SUFFIXES):
            images.append(name)
        else:
            others.append(root / name)
    shards = [file for file in others if file.match("data-*.arrow")]
    saved = {file.parent.name: str(file.parent) for file in shards if file.parent.parent == root}
    try:
        if (root / "dataset_dict.json").is_file() or any(file.parent == root for file in shards):
            return from_datasets(datasets.load_from_disk(str(root)), root, labels)
        if saved:
            splits = {name: datasets.load_from_disk(folder) for name, folder in saved.items()}
            return from_datasets(splits, root, labels)
    except OSError as error:
        raise UserError(f"Cannot read the saved dataset {root}: {error}") from None
    if any(IDX_IMAGES.search(file.name) for file in others):
        return read_idx(others)

    parquet: dict[str, list[Path]] = {}
    for file in others:
        if file.suffix.lower() == ".parquet":
            split = split_mentioned(str(file.relative_to(root))) or "all"
            parquet.setdefault(split, []).append(file)
    with suppress(*[UserError] if images else []):  # Beside images, it may be something else.
        if parquet:
            return read_parquet(root, parquet, labels)
    tables = [file for file in others if file.suffix.lower() in _CSV]
    if labels.needed and tables and (listed := _read_tables(root, tables, images, labels)):
        return listed

    notes = [file for file in others if file.name.lower().endswith(_NOTES)]
    images = [name for name in names if not name.lower().endswith(_NOTES)]
    indexes = read_class_folders(root, images, split_folders)
    if labels.needed:
        _label_the_validation(root, indexes, notes, labels)
        for file in notes:
            if file.suffix.lower() in SPREADSHEETS and "label" in file.name.lower():
                raise UserError(_two_sources(root, file, "save it as CSV in its place"))
    if notes:
        log.info(f"Ignoring {len(notes)} file(s) of text or tables, such as {notes[0]}.")
    return indexes


def _read_tables(
    root: Path, tables: list[Path], names: list[str], labels: Labels
) -> dict[str, Index] | None:
    """The label files in a folder, if they are what labels its images."""
    homes = {name.rpartition("/")[0] for name in names}
    has_classes = sum(not split_named((root / home).name) for home in homes) > 1
    if not (chosen := _choose(root, tables, labels, has_classes)):
        return None
    try:
        indexes = read_label_files(chosen, labels)
    except UserError:
        text = next(iter(chosen.values())).read_bytes().replace(b"\0", b"").lower()
        stems = (Path(name).stem.lower().encode(errors="replace") for name in names[:20])
        if has_classes and not all(stem in text for stem in stems):
            return None  # It is about something else.
        raise
    prefix = prefix_of(root)
    images = {prefix + name for name in names}
    unlisted = images.difference(*(index.paths for index in indexes.values()))
    if has_classes and len(unlisted) > len(images) / 2:
        return None
    _log_tables(chosen, unlisted)
    return indexes


def _log_tables(tables: dict[str, Path], unlisted: set[str]) -> None:
    log.info(f"Taking the labels from {', '.join(map(str, tables.values()))}.")
    if unlisted:
        log.info(f"{len(unlisted)} image(s) such as {min(unlisted)} are not listed, and not used.")


def _choose(root: Path, tables: list[Path], labels: Labels, has_classes: bool) -> dict[str, Path]:
    """A table for each split, or one for "all", or none."""
    at_root = [file for file in tables if file.parent == root]
    by_name = {split: file for file in at_root if (split := split_named(file.stem))}
    by_folder = {
        s: f for f in tables if f.parent.parent == root and (s := split_named(f.parent.name))
    }
    for by_split in (by_name, by_folder):
        if "train" in by_split:
            return by_split
    candidates = [file for file in at_root if not _TEMPLATE.search(file.name)]
    if len(at_root) > 1:
        listing = _that_list_images(candidates)
        if has_classes:
            for file in listing:
                if _contradicts_the_folders(file, labels):
                    raise UserError(_two_sources(root, file, "point data.path at it"))
            return {}
        # Only a table can give the labels. After a partial download, most of its files are missing.
        candidates = listing or _that_list_images(candidates, share=0) or candidates
    if len(candidates) > 1:
        raise UserError(
            f"Several tables may list the images in {root}: "
            f"{', '.join(f.name for f in candidates)}. Point data.path at the one with the labels, "
            "and any files that are missing will be named."
        )
    return {"all": candidates[0]} if candidates else {}


def _contradicts_the_folders(table: Path, labels: Labels) -> bool:
    """Whether it gives the images of one folder different labels."""
    with suppress(UserError):
        pairs = {
            (Path(path).parent, label)
            for index in read_label_files({"all": table}, labels).values()
            for path, label in zip(index.paths, index.labels, strict=True)
            if label
        }
        return len(pairs) > len({folder for folder, _ in pairs})
    return False


def _two_sources(root: Path, table: Path, fix: str) -> str:
    return (
        f"Are the labels in {table}, or do the folders give them? If the table has them, {fix}. "
        f"Otherwise move it out of {root}."
    )


def _that_list_images(tables: list[Path], share: float = 0.5) -> list[Path]:
    """Return the tables in which more than this share of the first rows name an existing image."""
    finders = {file.parent: Finder(file.parent) for file in tables}
    found = []
    for file in tables:
        names_image = finders[file.parent].names_image
        with suppress(UserError, OSError):
            _, rows = header_and_rows(file, names_image, most_rows=200)
            if sum(any(map(names_image, cells)) for _, cells in rows) > share * len(rows):
                found.append(file)
    return found


def _label_the_validation(
    root: Path, indexes: dict[str, Index], notes: list[Path], labels: Labels
) -> None:
    """Beside a training split in class folders, "val" may have a table, as Tiny ImageNet's has.

    That table then leaves the `notes`. A split's lone folder such as images/ is no class.
    """
    found = {name: set(filter(None, index.labels)) for name, index in indexes.items()}
    classes = found.get("train", set()) if len(found.get("train", ())) > 1 else set()
    for name, index in indexes.items():
        if len(found[name]) == 1 and min(found[name] - classes, default="").lower() in _CONTAINERS:
            index.labels, found[name] = [None] * len(index.labels), set()
    if not classes or found.get("val") != set():
        return
    own = [file for file in notes if split_mentioned(str(file.relative_to(root))) == "val"]
    tables = _that_list_images([file for file in own if file.suffix.lower() in _TABLES])
    chosen = {"val": tables[0]} if len(tables) == 1 else {}
    listed = read_label_files(chosen, replace(labels, classes=frozenset(classes)))
    if listed.keys() == {"val"}:
        _log_tables(chosen, set(indexes["val"].paths).difference(listed["val"].paths))
        indexes["val"] = listed["val"]
        notes.remove(tables[0])
