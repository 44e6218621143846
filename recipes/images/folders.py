"""Class folders, with or without split folders around them."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from trainlib import UserError

from .listing import Listing, clean, split_named

log = logging.getLogger("trainlib")

_JUNK = ("thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r", "$recycle.bin")
_NOTES = re.compile(
    r"(\.(txt|md|csv|tsv|jsonl?|xml|xmp|aae|ya?ml|html|py|ipynb)|^license|^readme)$"
)


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file but hidden ones and those that systems leave behind. Links are followed."""
    if (real := folder.resolve()) in above:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    for entry in entries:
        if not entry.name.startswith(".") and entry.name.lower() not in _JUNK:
            yield from walk(Path(entry), (*above, real)) if entry.is_dir() else [Path(entry)]


def without_notes(files: list[Path]) -> list[Path]:
    """All else counts as an image, so that a format which cannot be read is reported."""
    return [file for file in files if not _NOTES.search(file.name.lower())]


def has_split_folders(paths: list[tuple[str, ...]]) -> bool:
    """Whether train/ is a split. It is a class if it holds images as its neighbours do."""
    inner: dict[str, list[str | None]] = {}
    for parts in paths:
        if len(parts) > 1:
            inner.setdefault(parts[0], []).append(clean(parts[1]) if len(parts) > 2 else None)
    nested = {
        top: set(subs) - {None} for top, subs in inner.items() if subs.count(None) < len(subs) / 2
    }
    splits = [top for top in nested if split_named(top)]
    if not splits or len(splits) > 1 or all(map(split_named, inner)):
        return bool(splits)
    return any(nested[splits[0]] & subs for top, subs in nested.items() if top != splits[0])


def read_folders(root: Path, files: list[Path]) -> dict[str, Listing]:
    """Images deeper inside a class folder belong to that class. With no split folders, the one
    listing is named "all"."""
    images = without_notes(files)
    if notes := sorted(set(files) - set(images)):
        log.info(f"Passing over {len(notes)} text file(s), such as {notes[0]}.")
    if not images:
        raise UserError(f"There are no images in {root}.")
    paths = [file.relative_to(root).parts for file in images]
    outer = 0  # Unpacking an archive often leaves one folder around everything.
    while all(
        len(p) > outer + 2 and p[outer] == paths[0][outer] for p in paths
    ) and not split_named(paths[0][outer]):
        outer += 1
    is_split = has_split_folders([parts[outer:] for parts in paths])

    rows: dict[str, list[tuple[Path, str, str | None, str]]] = {}
    homes: dict[str, str] = {}
    for file, whole in zip(images, paths, strict=True):
        parts, split, fault = whole[outer:], "all", ""
        if is_split and len(parts) == 1:
            split, fault = "train", "is in no split folder"
        elif is_split:
            split = split_named(parts[0]) or parts[0]
            if homes.setdefault(split, parts[0]) != parts[0]:
                raise UserError(f"In {root}, both {homes[split]} and {parts[0]} mean '{split}'.")
            parts = parts[1:]
        label = clean(parts[0]) if len(parts) > 1 else None
        rows.setdefault(split, []).append((file, "/".join(whole), label, fault))
    used = {folder for file in files for folder in file.parents}
    for top in [root / name for name in homes.values()] or [root]:
        for folder in sorted(top.glob("[!.]*/")):
            if folder.is_dir() and folder not in used and folder.name.lower() not in _JUNK:
                log.warning(f"The folder {folder} holds no images, so it is no class.")
    return {split: Listing.of_files(found) for split, found in rows.items()}
