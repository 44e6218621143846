"""Class folders, with or without split folders around them."""

from collections import defaultdict
from itertools import groupby
from pathlib import Path

from trainlib.errors import UserError
from trainlib.readers.files import prefix_of
from trainlib.readers.images.index import Index, Row
from trainlib.readers.labels import clean, split_named

Parts = tuple[str, ...]  # A folder's path, from some folder down.


def read_class_folders(root: Path, names: list[str], has_splits: bool | None) -> dict[str, Index]:
    """Deeper images belong to their class folder. With no splits, the one index is "all"."""
    if not names:
        raise UserError(f"There are no images in {root}.")
    files: dict[Parts, list[str]] = defaultdict(list)
    for text, group in groupby(names, lambda name: name.rpartition("/")[0]):
        files[Path(text).parts] += group
    folders = list(files)
    outer = _wrappers(folders, stop_at_split=True)
    if has_splits is None:
        counts = {folder[outer:]: len(files[folder]) for folder in folders}
        has_splits = _has_split_folders(root.joinpath(*folders[0][:outer]), counts)

    by_home: dict[str, list[Parts]] = defaultdict(list)
    for folder in folders:
        by_home[folder[outer] if has_splits and folder[outer:] else ""].append(folder)
    loose = by_home.pop("", []) if has_splits else []
    prefix = prefix_of(root)
    rows: dict[str, list[Row]] = defaultdict(list)
    for home, members in by_home.items():
        if (split := split_named(home) or home or "all") in rows:
            twins = " and ".join(other for other in by_home if split_named(other) == split)
            raise UserError(f"In {root}, both {twins} mean '{split}'.")
        depth = outer + bool(home)
        depth += _wrappers([folder[depth:] for folder in members])
        for folder in members:
            label = clean(folder[depth]) if folder[depth:] else None
            rows[split] += [(prefix + name, name, label, "") for name in files[folder]]
    for folder in loose:
        for name in files[folder]:
            rows["train"].append((prefix + name, name, None, "is in no split folder"))
    return {split: Index.of_files(found) for split, found in rows.items()}


def _wrappers(folders: list[Parts], *, stop_at_split: bool = False) -> int:
    """How many lone folders lie around the classes, as unpacking an archive often leaves."""
    depth = 0
    while all(len(parts) > depth + 1 and parts[depth] == folders[0][depth] for parts in folders):
        if stop_at_split and split_named(folders[0][depth]):
            break
        depth += 1
    return depth


def _has_split_folders(root: Path, counts: dict[Parts, int]) -> bool:
    """Whether train/ is a split or a class. Where it could be either, the user must say.

    `counts` has the number of images that lie directly in each folder.
    """
    inner: dict[str, list[str | None]] = defaultdict(list)  # The subfolder of each image.
    for parts, count in counts.items():
        if parts:
            inner[parts[0]] += [clean(parts[1]) if parts[1:] else None] * count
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
