"""A CSV or TSV of file and label, as people and spreadsheets save it."""

import codecs
import csv
import io
import logging
import re
from functools import cached_property
from pathlib import Path, PureWindowsPath

from trainlib import UserError

from .decode import SUFFIXES
from .folders import walk
from .listing import Listing, clean, split_named

log = logging.getLogger("trainlib")

FILE_COLUMNS = (
    "file",
    "filename",
    "filepath",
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
_SPLIT_COLUMNS = ("split", "set", "subset")

Row = tuple[int, list[str]]  # Its line, and its cells.


def find_column(header: list[str], names: tuple[str, ...]) -> int | None:
    """The first of the names that the header has, in any case and with any separators."""
    keys = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    wanted = (re.sub(r"[\W_]", "", name.lower()) for name in names)
    return next((keys.index(name) for name in wanted if name in keys), None)


def _read_text(file: Path) -> str:
    content = file.read_bytes()
    try:
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return content.decode("utf-16")
        if b"\0" in content[:2]:
            return content.decode("utf-16-le" if content[0] else "utf-16-be")
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        log.warning(f"{file} is not UTF-8: reading it as Windows-1252. Check the class names.")
        return content.decode("cp1252", errors="replace")


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def _table(file: Path) -> tuple[list[str], list[Row]]:
    """The header, which may be empty, and the rows under it. Titles above it are left out."""
    text, found = _read_text(file).rstrip("\x1a"), []
    for delimiter in ",;\t|":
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
            header, start = rows[named[-1]][1], named[-1] + 1
        elif data:  # The row above the first image is a header if it is as full.
            above, start = rows[data[0] - 1][1] if data[0] else [], data[0]
            header = (
                above if sum(map(bool, above)) >= max(2, sum(map(bool, rows[start][1]))) else []
            )
        else:
            continue
        score = bool(named), sum(len(cells) > 1 for _, cells in rows[start:])
        found.append((score, header, rows[start:]))
    _, header, rows = max(found, key=lambda each: each[0], default=(0, [], []))
    if not rows:
        raise UserError(f"{file} lists no images. It needs the columns 'file' and 'label'.")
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

    def __call__(self, name: str) -> tuple[Path, str]:
        """The path and its fault. The list may leave out outer folders, or be another machine's."""
        if (path := self.folder / name).is_file():
            return path, ""
        *folders, last = name.casefold().split("/")
        is_absolute = bool(PureWindowsPath(name).anchor)
        matches = [
            file
            for file, real in self._by_name.get(last, ())
            if real[len(real) - len(folders) :] == folders
            or (is_absolute and folders[len(folders) - len(real) :] == real)
        ]
        if len(matches) == 1:
            return matches[0], ""
        return path, f"could be any of {len(matches)} files" if matches else "is missing"


def read_label_file(file: Path, label_column: str | None, split: str = "all") -> dict[str, Listing]:
    """Paths count from the file's folder. A column "split" sorts the rows into splits."""
    header, rows = _table(file)
    first = rows[0][1]
    by_content = next((index for index, cell in enumerate(first) if _is_image(cell)), None)
    by_name = find_column(header, FILE_COLUMNS)
    names_fit = by_name is not None and (
        by_content is None or _is_image("".join(first[by_name : by_name + 1]))
    )
    at_file = by_name if names_fit else by_content
    at_split = find_column(header, _SPLIT_COLUMNS)
    at_label = find_column(header, (label_column,) if label_column else LABEL_COLUMNS)
    others = [i for i, cell in enumerate(header or first) if cell and i not in (at_file, at_split)]
    if at_label is None and (label_column or len(others) > 1):
        raise UserError(
            f"{file}: which column holds the label? Name it 'label', or set data.label_column to "
            f"one of: {', '.join(header) or '(there is no header)'}."
        )
    at_label = at_label if at_label is not None else next(iter(others), None)

    find, width = _Finder(file.parent), len(header or first)
    found: dict[str, list[tuple[Path, str, str | None, str]]] = {}
    seen: dict[Path, str] = {}
    for line, cells in rows:
        if cells == header:  # Files that were joined repeat it.
            continue
        at = dict[int | None, str](enumerate(cells))
        name, label = (
            at.get(at_file, "").replace("\\", "/").removeprefix("./"),
            at.get(at_label, ""),
        )
        path, fault = find(name) if name else (file.parent, "names no file")
        if not fault and path.is_relative_to(file.parent):  # Its real name, however it is listed.
            name = path.relative_to(file.parent).as_posix()
        if any(cells[width:]):
            fault = "has more cells than there are columns"
        elif not fault and seen.setdefault(path, label) != label:
            fault = f"is listed as both '{seen[path]}' and '{label}'"
        if at_split is not None and not at.get(at_split):
            fault = fault or "has no split"
        own = at.get(at_split) or ("train" if at_split is not None else split)
        fault = fault and f"{fault} ({file.name}, line {line})"
        found.setdefault(split_named(own) or own, []).append((path, name, label or None, fault))
    return {name: Listing.of_files(entries) for name, entries in found.items()}
