"""A table of files and labels: its header, which column is which, and each row's file."""

import os
import re
import zipfile
from collections.abc import Callable
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from trainlib.errors import UserError
from trainlib.readers.files import names_below, prefix_of
from trainlib.readers.image_files import is_image_name
from trainlib.readers.images.index import Index, Labels, Row
from trainlib.readers.labels import clean, split_named
from trainlib.readers.tables import read_rows

FILE_COLUMNS = (
    *("file", "filename", "filepath", "filepaths", "path", "image", "imagepath", "imagefile"),
    *("imagename", "img", "photo", "imageid", "id"),
)
LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "target")
SPLIT_COLUMNS = ("split", "set", "subset", "dataset", "partition")
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_ZERO = re.compile(r"|0([.,]0*)?(e\+0+)?|false", re.IGNORECASE)
_ONE = re.compile(r"1([.,]0*)?(e\+0+)?|true", re.IGNORECASE)
_ANCHOR = re.compile(r"/|[a-z]:")  # What an absolute path starts with, on any system.

Line = tuple[int, list[str]]  # Its number, and its cells.


def read_label_files(files: dict[str, Path], labels: Labels) -> dict[str, Index]:
    """A file for each split, or one for "all". Paths count from the file's folder."""
    found: dict[str, list[Row]] = {}
    seen: dict[str, tuple[str, str]] = {}
    for usual_split, file in files.items():
        finder = Finder(file.parent)
        header, rows = header_and_rows(file, finder.names_image)
        rows = [row for row in rows if row[1] != header] or rows  # Joined files repeat it.
        at_file = _file_column(file, header, rows, finder)
        at_split = find_column(header, SPLIT_COLUMNS)
        if not any(split_named(_cell(cells, at_split)) for _, cells in rows):
            at_split = None
        row_labels = _row_labels(file, header, rows, labels, {at_file, at_split})
        width = len(header or rows[0][1])
        for (line, cells), label in zip(rows, row_labels, strict=True):
            name = _cell(cells, at_file).replace("\\", "/")
            split = usual_split if at_split is None else _cell(cells, at_split)
            split = split_named(split) or split
            path, fault = finder.find(name, split) if name else (str(file.parent), "names no file")
            if not fault and path.startswith(finder.prefix):  # However it is listed.
                name = path.removeprefix(finder.prefix)
            if any(cells[width:]) or not split:
                fault = "has more cells than there are columns" if split else "has no split"
            elif not fault and seen.get(path) == (split, label):
                continue  # A repeated row counts once.
            elif not fault and seen.setdefault(path, (split, label)) != (split, label):
                both = (seen[path][0], split) if seen[path][0] != split else (seen[path][1], label)
                fault = f"is listed as both '{both[0]}' and '{both[1]}'"
            fault = fault and f"{fault} ({file.name}, line {line})"
            found.setdefault(split or "train", []).append((path, name, label or None, fault))
    return {split: Index.of_files(rows, has_label_cells=True) for split, rows in found.items()}


def header_and_rows(
    file: Path, names_image: Callable[[str], bool], most_rows: int | None = None
) -> tuple[list[str], list[Line]]:
    """The header, which may be empty, and the rows under it. Titles above it are left out.

    `names_image` looks a cell up on the disk, for a table with no usual header and no extensions.
    """
    if file.suffix.lower() in SPREADSHEETS or zipfile.is_zipfile(file):  # It may be renamed.
        raise UserError(f"{file} is a spreadsheet. Save it as CSV.")
    readings = (  # From the surest sign of the delimiter to the weakest.
        read_rows(file, lambda cells: _names(cells, FILE_COLUMNS) and _names(cells, LABEL_COLUMNS)),
        read_rows(file, lambda cells: any(map(is_image_name, cells))),
        read_rows(file, lambda cells: any(map(names_image, cells))),
        read_rows(file, lambda cells: any(map(is_image_name, cells[:1])), " "),
        read_rows(file, lambda cells: any(map(names_image, cells[:1])), " "),
        read_rows(file, lambda cells: _names(cells, FILE_COLUMNS)),
    )
    found = next(filter(None, (list(islice(reading, most_rows)) for reading in readings)), [])
    lines = [(line, [clean(cell.rstrip("\x1a")) for cell in cells]) for line, cells in found]
    lines = [(line, cells) for line, cells in lines if any(cells)]
    for is_image in (is_image_name, names_image):
        header, rows = _cut_off_header(lines, is_image)
        if rows:
            return header, rows
    raise UserError(
        f"{file} lists no images: none of its cells names one in {file.parent}. It needs the "
        "columns 'file' and 'label'."
    )


def _cut_off_header(
    rows: list[Line], is_image: Callable[[str], bool]
) -> tuple[list[str], list[Line]]:
    first = next((i for i, (_, cells) in enumerate(rows) if any(map(is_image, cells))), None)
    top = [cells for _, cells in rows[:50][:first]]
    if named := [i for i, cells in enumerate(top) if _names(cells, FILE_COLUMNS)]:
        at = next((i for i in named if _names(top[i], LABEL_COLUMNS)), named[0])
        return top[at], rows[at + 1 :]
    if first is None:
        return [], []
    start = first
    if is_image is not is_image_name:  # Then rows whose file is missing may come first.
        width = sum(map(bool, rows[first][1]))
        full = (i for i, (_, cells) in enumerate(rows) if sum(map(bool, cells)) >= width)
        start = min(next(full) + 1, first)
    above = rows[start - 1][1] if start else []  # It is a header if it is as full.
    is_header = sum(map(bool, above)) >= max(2, sum(map(bool, rows[start][1])))
    return above if is_header else [], rows[start:]


def find_column(header: list[str], names: tuple[str, ...]) -> int | None:
    """The first of the names that the header has, in any case and with any separators."""
    keys = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    wanted = (re.sub(r"[\W_]", "", name.lower()) for name in names)
    return next((keys.index(name) for name in wanted if name in keys), None)


def _names(header: list[str], names: tuple[str, ...]) -> bool:
    return find_column(header, names) is not None


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _file_column(file: Path, header: list[str], rows: list[Line], finder: "Finder") -> int | None:
    """The column with a usual name, or with extensions, or else whose cells name the images."""
    first = rows[0][1]
    named = find_column(header, FILE_COLUMNS)
    if is_image_name(_cell(first, named)):
        return named
    if (column := next((i for i, c in enumerate(first) if is_image_name(c)), None)) is not None:
        return column
    names = (_cell(cells, named) for _, cells in rows)
    if any(name and (not finder.find(name, "")[1] or finder.names_image(name)) for name in names):
        return named

    columns = [tuple(_cell(cells, i) for _, cells in rows) for i in range(len(header or first))]
    hits = {column: sum(map(finder.names_image, set(column))) for column in columns}
    most = max(hits.values())
    if not most or (named is not None and most < len(rows) / 2):
        return named  # Its files are missing, and will be named.
    best = [columns.index(column) for column, count in hits.items() if count == most]
    if len(best) > 1:
        raise UserError(
            f"{file}: the columns {best[0] + 1} and {best[1] + 1} could both name the images. "
            "Give the right one the header 'file'."
        )
    return best[0]


def _row_labels(
    file: Path, header: list[str], rows: list[Line], labels: Labels, taken: set[int | None]
) -> list[str]:
    """Each row's label, or "". The `taken` columns hold something else."""
    if not labels.needed:
        return [""] * len(rows)
    column = find_column(header, (labels.column,) if labels.column else LABEL_COLUMNS)
    others = [i for i, cell in enumerate(header or rows[0][1]) if cell and i not in taken]
    if column is None and not labels.column:
        if not others:
            return [""] * len(rows)
        known = [i for i in others if all(_cell(cells, i) in labels.classes for _, cells in rows)]
        if header and len(others) > 1 and all(_is_mostly_marks(rows, i) for i in others):
            return [_one_hot_label(file, header, row, others) for row in rows]
        if len(others) == 1 or len(known) == 1:
            column = (known or others)[0]
    if column is None:
        raise UserError(
            f"{file}: which column holds the label? Name it 'label', or set data.label_column to "
            f"one of: {', '.join(header) or '(there is no header)'}."
        )
    return [_cell(cells, column) for _, cells in rows]


def _is_mostly_marks(rows: list[Line], column: int) -> bool:
    cells = (_cell(cells, column) for _, cells in rows)
    return sum(bool(_ZERO.fullmatch(c) or _ONE.fullmatch(c)) for c in cells) > len(rows) / 2


def _one_hot_label(file: Path, header: list[str], row: Line, columns: list[int]) -> str:
    line, cells = row
    marks = {header[i]: cells[i] for i in columns if not _ZERO.fullmatch(_cell(cells, i))}
    if len(marks) > 1 or not all(map(_ONE.fullmatch, marks.values())):
        raise UserError(
            f"{file}, line {line} has {marks}, where one-hot columns hold a single 1. To learn "
            "one column's values, name it in data.label_column."
        )
    return next(iter(marks), "")


def _endings(parts: list[str]) -> list[str]:
    return ["/".join(parts[start:]) for start in range(len(parts))]


class Finder:
    """Finds a listed file although its case or accents differ, as Windows and macOS would.

    The list may leave out outer folders or the extension, or hold another machine's paths.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.prefix = prefix_of(folder)
        self.find = cache(self._find)  # Thousands of rows may give one name that fits many files.

    @cached_property
    def _files(self) -> dict[str, list[str]]:
        """The names below the folder by their whole path, as "/a/b.png", and by its endings."""
        files: dict[str, list[str]] = {}
        for name in names_below(self.folder):
            *folders, last = (clean(part).casefold() for part in name.split("/"))
            for spelling in (last, last.rpartition(".")[0]) if is_image_name(last) else (last,):
                for ending in _endings(["", *folders, spelling]):
                    files.setdefault(ending, []).append(name)
        return files

    def _matches(self, name: str) -> list[str]:
        name = name.casefold()
        if not _ANCHOR.match(name):
            return self._files.get(name, [])
        return [
            file for end in _endings(name.split("/")) for file in self._files.get(f"/{end}", ())
        ]

    def names_image(self, cell: str) -> bool:
        """Whether the cell could mean one of the folder's images."""
        return any(map(is_image_name, self._matches(cell.replace("\\", "/"))))

    def _find(self, name: str, split: str) -> tuple[str, str]:
        """The path, and its fault if it has one."""
        # Unlike a Path's, this test does not raise for another user's folder.
        is_file = os.path.isfile
        if is_file(path := (self.folder / name).as_posix()):
            return path, ""
        above = (self.folder.parent / name).as_posix()
        if above.startswith(self.prefix) and is_file(above):
            return above, ""
        matches = self._matches(name)
        if len(matches) > 1:
            in_split = [m for m in matches if split_named((self.folder / m).parent.name) == split]
            matches = in_split or matches
        if len(matches) == 1:
            return self.prefix + matches[0], ""
        if not matches:
            return path, "is missing"
        return path, f"could be any of {len(matches)} files, such as {matches[0]} and {matches[1]}"
