"""Which of the tables in a folder label its images."""

import logging
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainlib import UserError

from .columns import header_and_rows, spreadsheet_error
from .finding import Finder
from .label_files import read_label_files
from .listing import SPREADSHEETS, Labels, Listing, split_mentioned, split_named

log = logging.getLogger("trainlib")

_CSV = (".csv", ".tsv")
TABLES = (*_CSV, ".txt")
# A competition's template for answers lists the test images, with made-up labels.
_TEMPLATE = re.compile(r"(sample|example).?submission|submission.?(format|sample|example)", re.I)
_CONTAINERS = ("images", "imgs", "img")


def read_tables(
    root: Path, files: list[Path], images: list[Path], labels: Labels
) -> dict[str, Listing] | None:
    """The label files in a folder, if they are what labels its images."""
    if not (tables := [file for file in files if file.suffix.lower() in _CSV]):
        return None
    homes = {file.parent for file in images}
    has_classes = sum(not split_named(home.name) for home in homes) > 1
    chosen = _choose(root, tables, labels, has_classes)
    if not chosen:
        return None
    try:
        listings = read_label_files(chosen, labels)
    except UserError:
        text = next(iter(chosen.values())).read_bytes().replace(b"\0", b"").lower()
        mentions = sum(
            file.stem.lower().encode(errors="replace") in text for file in sorted(images)[:20]
        )
        if has_classes and mentions < min(len(images), 20):
            return None  # It is about something else.
        raise
    unlisted = sorted(set(images) - {path for each in listings.values() for path in each.paths})
    if has_classes and len(unlisted) > len(images) / 2:
        return None
    log.info(f"Taking the labels from {', '.join(map(str, chosen.values()))}.")
    _tell_of_unlisted(unlisted)
    return listings


def _tell_of_unlisted(images: list[Path]) -> None:
    if images:
        log.info(f"{len(images)} image(s) are not listed there, and not used: {images[0]}, ...")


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
        candidates = _that_list_images(candidates)
        if has_classes:
            for file in candidates:
                if _contradicts_the_folders(file, labels):
                    raise UserError(_two_sources(root, file, "point data.path at it"))
            return {}
    if len(candidates) > 1:
        raise UserError(
            f"Several tables list the images in {root}: {', '.join(f.name for f in candidates)}. "
            "Point data.path at the one with the labels."
        )
    return {"all": candidates[0]} if candidates else {}


def _contradicts_the_folders(table: Path, labels: Labels) -> bool:
    """Whether it gives the images of one folder different labels."""
    with suppress(UserError):
        pairs = {
            (path.parent, label)
            for listing in read_label_files({"all": table}, labels).values()
            for path, label in zip(listing.paths, listing.labels, strict=True)
            if label
        }
        return len(pairs) > len({folder for folder, _ in pairs})
    return False


def _two_sources(root: Path, table: Path, cure: str) -> str:
    return (
        f"Are the labels in {table}, or do the folders give them? If the table has them, {cure}. "
        f"Otherwise move it out of {root}."
    )


def _that_list_images(tables: list[Path]) -> list[Path]:
    finders = {file.parent: Finder(file.parent) for file in tables}
    found = []
    for file in tables:
        names_image = finders[file.parent].names_image
        with suppress(UserError, OSError):
            _, rows = header_and_rows(file, names_image, most_rows=200)
            if sum(any(map(names_image, cells)) for _, cells in rows) > len(rows) / 2:
                found.append(file)
    return found


def label_the_rest(
    root: Path, listings: dict[str, Listing], notes: list[Path], labels: Labels
) -> list[Path]:
    """See to the splits that have no class folders. Returns the notes that were not read.

    Beside a training split in class folders, validation may have a table, as Tiny ImageNet's has.
    """
    found = {name: set(filter(None, listing.labels)) for name, listing in listings.items()}
    classes = found.get("train", set()) if len(found.get("train", ())) > 1 else set()
    for name, listing in listings.items():
        if len(found[name]) == 1 and min(found[name] - classes, default="").lower() in _CONTAINERS:
            listing.labels, found[name] = [None] * len(listing.labels), set()

    if classes and found.get("val") == set():
        own = [f for f in notes if split_mentioned(str(f.relative_to(root))) == "val"]
        tables = _that_list_images([file for file in own if file.suffix.lower() in TABLES])
        if len(tables) == 1:
            log.info(f"Taking the labels of the validation split from {tables[0]}.")
            listed = read_label_files(
                {"val": tables[0]}, replace(labels, classes=frozenset(classes))
            )
            if listed.keys() == {"val"}:
                _tell_of_unlisted(sorted(set(listings["val"].paths) - set(listed["val"].paths)))
                listings["val"] = listed["val"]
                return [file for file in notes if file != tables[0]]
        _name_likely_labels("The validation images", own or notes)
    elif found.get("train", found.get("all")) == set():
        _name_likely_labels(f"The images in {root}", notes)

    for file in notes:
        if file.suffix.lower() in SPREADSHEETS and "label" in file.name.lower():
            raise UserError(_two_sources(root, file, "save it as CSV in its place"))
    return notes


def _name_likely_labels(images: str, notes: list[Path]) -> None:
    """Raise, if there is a file that may hold the labels which the folders do not give."""
    if spreadsheets := [file for file in notes if file.suffix.lower() in SPREADSHEETS]:
        raise spreadsheet_error(spreadsheets[0])
    likely = [
        str(file)
        for file in notes
        if file.suffix.lower() in (*TABLES, ".json", ".jsonl", ".xml")
        and not file.name.lower().startswith(("readme", "license"))
        and not _TEMPLATE.search(file.name)
    ]
    if likely:
        raise UserError(
            f"{images} have no labels: they lie in no class folders. If the labels are in "
            f"{', '.join(likely[:3])}{', ...' if likely[3:] else ''}, point data.path at a CSV "
            "of them, with the columns 'file', 'label' and optionally 'split'."
        )
