"""Class folders, with or without split folders around them."""

from pathlib import Path

from trainlib.errors import UserError
from trainlib.readers.images.index import Index, Row
from trainlib.readers.labels import clean, split_named

Parts = list[str]  # A file's path, from some folder down.


def read_class_folders(root: Path, names: list[str], has_splits: bool | None) -> dict[str, Index]:
    """Deeper images belong to their class folder. With no splits, the one index is "all"."""
    if not names:
        raise UserError(f"There are no images in {root}.")
    paths = [name.split("/") for name in names]
    outer = _wrappers(paths, stop_at_split=True)
    if has_splits is None:
        inside = root.joinpath(*paths[0][:outer])
        has_splits = _has_split_folders(inside, [parts[outer:] for parts in paths])

    by_home: dict[str, list[Parts]] = {}
    for parts in paths:
        home = parts[outer] if has_splits and parts[outer + 1 :] else ""
        by_home.setdefault(home, []).append(parts)
    loose = by_home.pop("", []) if has_splits else []
    rows: dict[str, list[Row]] = {}
    for home, members in by_home.items():
        if (split := split_named(home) or home or "all") in rows:
            twins = " and ".join(other for other in by_home if split_named(other) == split)
            raise UserError(f"In {root}, both {twins} mean '{split}'.")
        depth = outer + bool(home)
        depth += _wrappers([parts[depth:] for parts in members])
        rows[split] = []
        for parts in members:
            name = "/".join(parts)
            label = clean(parts[depth]) if parts[depth + 1 :] else None
            rows[split].append((f"{root}/{name}", name, label, ""))
    for name in map("/".join, loose):
        rows.setdefault("train", []).append((f"{root}/{name}", name, None, "is in no split folder"))
    return {split: Index.of_files(found) for split, found in rows.items()}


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
