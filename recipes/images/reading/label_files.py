"""A CSV or TSV of file and label, as people and spreadsheets save it."""

import csv
import io
import logging
import re
from functools import cached_property
from pathlib import Path, PureWindowsPath

from trainlib import UserError, open_text

from .folders import walk
from .listing import SUFFIXES, Labels, Listing, Row, clean, split_named

log = logging.getLogger("trainlib")

FILE_COLUMNS = (
    "file",
    "filename",
    "filepath",
    "filepaths",
    "path",
    "image",
    "imagepath",
    "imagefile",
    "imagename",
    "img",
    "photo",
    "imageid",
    "id",
)
LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "target")
SPLIT_COLUMNS = ("split", "set", "subset", "dataset", "partition")
_UNSUPPORTED = (".heic", ".heif", ".dng", ".cr2", ".nef", ".arw", ".svg", ".pdf", ".dcm", ".psd")

Line = tuple[int, list[str]]  # Its number, and its cells.


def find_column(header: list[str], names: tuple[str, ...]) -> int | None:
    """The first of the names that the header has, in any case and with any separators."""
    keys = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    wanted = (re.sub(r"[\W_]", "", name.lower()) for name in names)
    return next((keys.index(name) for name in wanted if name in keys), None)


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES + _UNSUPPORTED)


def _table(file: Path) -> tuple[list[str], list[Line]]:
    """The header, which may be empty, and the rows under it. Titles above it are left out."""
    with open_text(file) as stream:
        text = stream.read().rstrip("\x1a")
    found = []
    for delimiter in ",;\t| ":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, list(map(clean, cells))) for cells in reader]
        except csv.Error as error:
            raise UserError(f"{file}, line {reader.line_num}: {error}.") from None
        rows = [(line, cells) for line, cells in rows if any(cells)]
        named = [
            i for i, (_, c) in enumerate(rows[:50]) if find_column(c, FILE_COLUMNS) is not None
        ]
        data = [i for i, (_, cells) in enumerate(rows) if any(map(_is_image, cells))]
        if named := [i for i in named if not data or i < data[0]]:
            full = [i for i in named if find_column(rows[i][1], LABEL_COLUMNS) is not None]
            start = (full or named)[0] + 1
            header = rows[start - 1][1]
        elif data:  # The row above the first image is a header if it is as full.
            above, start = rows[data[0] - 1][1] if data[0] else [], data[0]
            header = (
                above if sum(map(bool, above)) >= max(2, sum(map(bool, rows[start][1]))) else []
            )
        else:
            continue
        wide = sum(len(cells) > 1 for _, cells in rows[start:])
        if delimiter == " " and not all(_is_image(cells[0]) for _, cells in rows[start:]):
            continue  # These spaces are parts of names.
        score = bool(named), wide
        found.append((score, header, rows[start:]))
    _, header, rows = max(found, key=lambda each: each[0], default=(0, [], []))
    if not rows:
        raise UserError(f"{file} lists no images. It needs the columns 'file' and 'label'.")
    for line, cells in rows:
        if any("\n" in cell and any(map(_is_image, re.split(r"[,;|\s]", cell))) for cell in cells):
            raise UserError(f"{file}: a quote is not closed, and swallows rows up to line {line}.")
    return header, rows


class _Finder:
    """Finds a listed file although its case or accents differ, as Windows and macOS would."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[Path, list[str]]]]:
        index: dict[str, list[tuple[Path, list[str]]]] = {}
        for file in walk(self.folder):
            parts = [clean(part).casefold() for part in file.relative_to(self.folder).parts]
            for name in (parts[-1], *([Path(parts[-1]).stem] if _is_image(parts[-1]) else [])):
                index.setdefault(name, []).append((file, parts[:-1]))
        return index

    def __call__(self, name: str, split: str) -> tuple[Path, str]:
        """The path and its fault. The list may leave out outer folders, or be another machine's."""
        for path in (self.folder / name, self.folder.parent / name):
            if (path == self.folder / name or path.is_relative_to(self.folder)) and path.is_file():
                return path, ""
        *folders, last = name.casefold().split("/")
        is_absolute = bool(PureWindowsPath(name).anchor)
        matches = [
            file
            for file, real in self._by_name.get(last, ())
            if real[len(real) - len(folders) :] == folders
            or (is_absolute and folders[len(folders) - len(real) :] == real)
        ]
        matches = [file for file in matches if split_named(file.parent.name) == split] or matches
        if len(matches) == 1:
            return matches[0], ""
        return (
            self.folder / name,
            f"could be any of {len(matches)} files" if matches else "is missing",
        )


def _columns(
    file: Path, header: list[str], rows: list[Line], labels: Labels
) -> tuple[int | None, int | None, int | None]:
    """Those of the file, the label and the split."""
    first = rows[0][1]
    at_file = find_column(header, FILE_COLUMNS)
    by_content = next((index for index, cell in enumerate(first) if _is_image(cell)), None)
    if at_file is None or (
        by_content is not None and not any(map(_is_image, first[at_file : at_file + 1]))
    ):
        at_file = by_content
    at_split = find_column(header, SPLIT_COLUMNS)
    if at_split is not None and not any(
        split_named("".join(c[at_split : at_split + 1])) for _, c in rows
    ):
        at_split = None
    if not labels.needed:
        return at_file, None, at_split
    at_label = find_column(header, (labels.column,) if labels.column else LABEL_COLUMNS)
    others = [i for i, cell in enumerate(header or first) if cell and i not in (at_file, at_split)]
    if at_label is None and (labels.column or len(others) > 1):
        raise UserError(
            f"{file}: which column holds the label? Name it 'label', or set data.label_column to "
            f"one of: {', '.join(header) or '(there is no header)'}."
        )
    return at_file, next(iter(others), None) if at_label is None else at_label, at_split


def read_label_files(files: dict[str, Path], labels: Labels) -> dict[str, Listing]:
    """A file for each split, or one for "all". Paths count from the file's folder."""
    found: dict[str, list[Row]] = {}
    seen: dict[Path, tuple[str, str]] = {}
    repeats = 0
    for usual_split, file in files.items():
        header, rows = _table(file)
        at_file, at_label, at_split = _columns(file, header, rows, labels)
        find, width = _Finder(file.parent), len(header or rows[0][1])
        for line, cells in rows:
            if cells == header:  # Files that were joined repeat it.
                continue
            at = dict[int | None, str](enumerate(cells))
            name, label = at.get(at_file, "").replace("\\", "/"), at.get(at_label, "")
            split = usual_split if at_split is None else at.get(at_split, "")
            split = split_named(split) or split
            path, fault = find(name, split) if name else (file.parent, "names no file")
            if not fault and path.is_relative_to(file.parent):  # However it is listed.
                name = path.relative_to(file.parent).as_posix()
            if any(cells[width:]) or not split:
                fault = "has more cells than there are columns" if split else "has no split"
            elif not fault and seen.get(path) == (split, label):
                repeats += 1
                continue
            elif not fault and seen.setdefault(path, (split, label)) != (split, label):
                both = (seen[path][0], split) if seen[path][0] != split else (seen[path][1], label)
                fault = f"is listed as both '{both[0]}' and '{both[1]}'"
            fault = fault and f"{fault} ({file.name}, line {line})"
            found.setdefault(split or "train", []).append((path, name, label or None, fault))
    if repeats:
        log.warning(f"{repeats} row(s) repeat an earlier one, and count once.")
    return {split: Listing.of_files(entries) for split, entries in found.items()}
