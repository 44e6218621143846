"""Class folders, with or without split folders around them."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from trainlib import UserError

from .listing import SPREADSHEETS, SUFFIXES, Listing, Row, clean, split_named

log = logging.getLogger("trainlib")

_JUNK = ("thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r", "$recycle.bin")
_RUN_FILES = {"config.yaml", "summary.json", "train.log"}  # They mark a run's own folder.
_NOTES = re.compile(
    r"(\.(txt|md|csv|tsv|jsonl?|parquet|xml|xmp|aae|ya?ml|html|py|ipynb)|^license|^readme)$"
)

Parts = tuple[str, ...]  # A file's path, from some folder down.


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file but hidden ones, a run's, and those that systems leave. Links are followed."""
    if (real := folder.resolve()) in above:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    if above and {entry.name for entry in entries} >= _RUN_FILES:
        return
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _JUNK:
            continue
        if entry.is_dir():
            yield from walk(folder / entry.name, (*above, real))
        else:
            yield folder / entry.name


def without_notes(files: list[Path]) -> list[Path]:
    """All else counts as an image, so that a format which cannot be read is reported."""
    return [file for file in files if not _is_note(file.name.lower())]


def _is_note(name: str) -> bool:
    if name.endswith(SUFFIXES):  # The usual case, which needs no search.
        return False
    return bool(_NOTES.search(name)) or name.endswith(SPREADSHEETS)


def _wrappers(paths: list[Parts], *, stop_at_split: bool = False) -> int:
    """How many lone folders lie around the classes, as unpacking an archive often leaves."""
    depth = 0
    while all(len(parts) > depth + 2 and parts[depth] == paths[0][depth] for parts in paths):
        if stop_at_split and split_named(paths[0][depth]):
            break
        depth += 1
    return depth


def _has_split_folders(root: Path, paths: list[Parts]) -> bool:
    """Whether train/ is a split or a class. Where it could be either, the user must say."""
    inner: dict[str, list[str | None]] = {}
    for parts in paths:
        if len(parts) > 1:
            inner.setdefault(parts[0], []).append(clean(parts[1]) if len(parts) > 2 else None)
    nested = {top: set(filter(None, s)) for top, s in inner.items() if s.count(None) < len(s) / 2}
    named = [top for top in inner if split_named(top)]
    if named and (len(named) == len(inner) or (len(named) > 1 and nested.keys() & set(named))):
        return True
    for top, folders in nested.items():
        if split_named(top) == "train" and len(folders) > 1:
            others = [set(subs) for other, subs in inner.items() if other != top and any(subs)]
            if not others or any(folders & subs for subs in others):
                raise UserError(
                    f"Is {root / top} a split or a class? Set data.split_folders to true or false."
                )
        if len(set(map(split_named, folders)) - {None}) > 1:
            raise UserError(
                f"{root / top} holds split folders. Point data.path at it, or if it is a class, "
                "set data.split_folders to false."
            )
    return False


def read_folders(root: Path, files: list[Path], split_folders: bool | None) -> dict[str, Listing]:
    """Deeper images belong to their class folder. With no splits, the one listing is "all"."""
    if not (images := without_notes(files)):
        raise UserError(f"There are no images in {root}.")
    above = len(root.parts)  # For many files, `relative_to` and `joinpath` would take seconds.
    by_path = {file.parts[above:]: file for file in images}
    paths = list(by_path)
    outer = _wrappers(paths, stop_at_split=True)
    if split_folders is None:
        inside = root.joinpath(*paths[0][:outer])
        split_folders = _has_split_folders(inside, [parts[outer:] for parts in paths])

    by_home: dict[str, list[Parts]] = {}
    for parts in paths:
        by_home.setdefault(parts[outer] if split_folders and parts[outer + 1 :] else "", []).append(
            parts
        )
    loose = by_home.pop("", []) if split_folders else []
    rows: dict[str, list[Row]] = {}
    for home, members in by_home.items():
        if (split := split_named(home) or home or "all") in rows:
            twins = " and ".join(other for other in by_home if split_named(other) == split)
            raise UserError(f"In {root}, both {twins} mean '{split}'.")
        depth = outer + bool(home)
        depth += _wrappers([parts[depth:] for parts in members])
        labels = [clean(parts[depth]) if parts[depth + 1 :] else None for parts in members]
        rows[split] = [
            (by_path[p], "/".join(p), label, "") for p, label in zip(members, labels, strict=True)
        ]
        _name_empty_folders(root.joinpath(*members[0][:depth]), {p[depth] for p in members})
    for parts in loose:
        rows.setdefault("train", []).append(
            (by_path[parts], "/".join(parts), None, "is in no split folder")
        )
    return {split: Listing.of_files(found) for split, found in rows.items()}


def _name_empty_folders(parent: Path, used: set[str]) -> None:
    for folder in sorted(parent.glob("[!.]*")):
        if folder.name not in used and folder.name.lower() not in _JUNK and folder.is_dir():
            log.info(f"The folder {folder} holds no images, so it is no class.")
