"""Find the file that a row of a label file means."""

import os
from functools import cached_property
from pathlib import Path, PureWindowsPath

from .folders import Parts, walk
from .listing import clean, is_image_name, split_named


class Finder:
    """Finds a listed file although its case or accents differ, as Windows and macOS would.

    The list may leave out outer folders or the extension, or hold another machine's paths.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._answers: dict[tuple[str, str], tuple[Path, str]] = {}

    @cached_property
    def _index(self) -> tuple[dict[Parts, list[Path]], dict[Parts, list[Path]]]:
        """The files by their whole path in the folder, and by each ending of that path."""
        by_whole: dict[Parts, list[Path]] = {}
        by_ending: dict[Parts, list[Path]] = {}
        outer = len(self.folder.parts)
        for file in walk(self.folder):
            *folders, name = (clean(part).casefold() for part in file.parts[outer:])
            for last in (name, Path(name).stem) if is_image_name(name) else (name,):
                parts = (*folders, last)
                by_whole.setdefault(parts, []).append(file)
                for start in range(len(parts)):
                    by_ending.setdefault(parts[start:], []).append(file)
        return by_whole, by_ending

    def _matches(self, name: str) -> list[Path]:
        by_whole, by_ending = self._index
        parts = tuple(name.casefold().split("/"))
        if not PureWindowsPath(name).anchor:
            return by_ending.get(parts, [])
        return [file for start in range(len(parts)) for file in by_whole.get(parts[start:], ())]

    def names_image(self, cell: str) -> bool:
        """Whether the cell could mean one of the folder's images."""
        return any(is_image_name(file.name) for file in self._matches(cell.replace("\\", "/")))

    def find(self, name: str, split: str) -> tuple[Path, str]:
        """The path, and its fault if it has one."""
        if (name, split) not in self._answers:
            self._answers[name, split] = self._search(name, split)
        return self._answers[name, split]

    def _search(self, name: str, split: str) -> tuple[Path, str]:
        # Unlike a Path's, this test does not raise for another user's folder.
        is_file = os.path.isfile
        if is_file(path := self.folder / name):
            return path, ""
        if (above := self.folder.parent / name).is_relative_to(self.folder) and is_file(above):
            return above, ""
        matches = self._matches(name)
        if len(matches) > 1:
            matches = [f for f in matches if split_named(f.parent.name) == split] or matches
        if len(matches) == 1:
            return matches[0], ""
        if not matches:
            return path, "is missing"
        first, second = (file.relative_to(self.folder) for file in matches[:2])
        return path, f"could be any of {len(matches)} files, such as {first} and {second}"
