"""The files in a folder of data, and a checksum of what was read from them."""

import hashlib
import json
import os
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

from trainlib.errors import UserError

_JUNK = ("thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r", "$recycle.bin")
_RUN_FILES = ("config.yaml", "summary.json", "train.log")


def walk(folder: Path) -> Iterator[Path]:
    """Yield the path of each file that `names_below` lists."""
    return map(folder.joinpath, names_below(folder))


def names_below(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> list[str]:
    """List each file at any depth that `entries` shows, as text like "cat/1.png".

    Making a Path of each would take far longer. Links are followed, but not in circles.
    """
    if (real := folder.resolve()) in above:
        return []
    names = []
    for entry in entries(folder):
        if entry.is_dir():
            names += names_below(folder / entry.name, f"{prefix}{entry.name}/", (*above, real))
        else:
            names.append(prefix + entry.name)
    return names


def prefix_of(folder: Path) -> str:
    """Return what the paths in a folder start with: "photos/", or "" for the current folder."""
    return (folder / "_").as_posix()[:-1]


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Return a folder's entries by name, without hidden files, system files and runs' folders."""
    try:
        found = sorted(os.scandir(folder), key=attrgetter("name"))
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    shown = [e for e in found if not e.name.startswith(".") and e.name.lower() not in _JUNK]
    return [entry for entry in shown if not (entry.is_dir() and _is_a_run(entry.path))]


def _is_a_run(folder: str) -> bool:
    # Unlike a Path's, this test does not raise for a folder that may not be entered.
    return all(os.path.exists(Path(folder, name)) for name in _RUN_FILES)  # noqa: PTH110


def hash_facts(*facts: Any) -> str:
    """A checksum of anything that JSON can hold, such as labels and the result of `hash_files`."""
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
