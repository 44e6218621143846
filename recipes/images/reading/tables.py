"""The header and the rows of a CSV or TSV, as people and spreadsheets save it."""

import csv
import io
import re
import zipfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from trainlib import UserError, open_text

from .listing import clean, is_image_name

FILE_COLUMNS = (
    *("file", "filename", "filepath", "filepaths", "path", "image", "imagepath", "imagefile"),
    *("imagename", "img", "photo", "imageid", "id"),
)
LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "target")
SPLIT_COLUMNS = ("split", "set", "subset", "dataset", "partition")

Line = tuple[int, list[str]]  # Its number, and its cells.


def find_column(header: list[str], names: tuple[str, ...]) -> int | None:
    """The first of the names that the header has, in any case and with any separators."""
    keys = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    wanted = (re.sub(r"[\W_]", "", name.lower()) for name in names)
    return next((keys.index(name) for name in wanted if name in keys), None)


def spreadsheet_error(file: Path) -> UserError:
    return UserError(
        f"{file} is a spreadsheet, which this recipe does not read. Save it as CSV, with the "
        "columns 'file' and 'label'."
    )


def read_table(
    file: Path, names_image: Callable[[str], bool], most_lines: int | None = None
) -> tuple[list[str], list[Line]]:
    """The header, which may be empty, and the rows under it. Titles above it are left out.

    `names_image` looks a cell up on the disk, for a table with no usual header and no extensions.
    """
    if zipfile.is_zipfile(file):  # An .xlsx that was renamed.
        raise spreadsheet_error(file)
    with open_text(file) as stream:
        text = "".join(islice(stream, most_lines)).rstrip("\x1a")
    header, rows = _parse(file, text, is_image_name)
    if not rows:
        header, rows = _parse(file, text, names_image)
    if not rows:
        raise UserError(
            f"{file} lists no images: none of its cells names one in {file.parent}. It needs the "
            "columns 'file' and 'label'."
        )
    for line, cells in rows:
        pieces = (piece for cell in cells if "\n" in cell for piece in re.split(r"[,;|\s]", cell))
        if any(is_image_name(piece) or names_image(piece) for piece in pieces):
            raise UserError(f"{file}: a quote is not closed, and swallows rows up to line {line}.")
    return header, rows


def _parse(file: Path, text: str, is_image: Callable[[str], bool]) -> tuple[list[str], list[Line]]:
    """With the delimiter that gives a known header, or else that cuts the most rows."""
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
        first = next((i for i, (_, cells) in enumerate(rows) if any(map(is_image, cells))), None)
        top = [cells for _, cells in rows[:50][:first]]
        named = [i for i, cells in enumerate(top) if find_column(cells, FILE_COLUMNS) is not None]
        if named:
            full = [i for i in named if find_column(top[i], LABEL_COLUMNS) is not None]
            start = (full or named)[0] + 1
            header = top[start - 1]
        elif first is not None:
            start = _first_row(rows, first, is_image)
            above = rows[start - 1][1] if start else []  # It is a header if it is as full.
            is_header = sum(map(bool, above)) >= max(2, sum(map(bool, rows[start][1])))
            header = above if is_header else []
        else:
            continue
        if delimiter == " " and not all(is_image(cells[0]) for _, cells in rows[start:]):
            continue  # These spaces are parts of names.
        wide = sum(len(cells) > 1 for _, cells in rows[start:])
        found.append(((bool(named), wide), header, rows[start:]))
    _, header, rows = max(found, key=lambda each: each[0], default=(0, [], []))
    return header, rows


def _first_row(rows: list[Line], first_image: int, is_image: Callable[[str], bool]) -> int:
    """Where images are known by being on the disk, rows whose file is missing may come first."""
    if is_image is is_image_name:
        return first_image
    width = sum(map(bool, rows[first_image][1]))
    full = (i for i, (_, cells) in enumerate(rows) if sum(map(bool, cells)) >= width)
    return min(next(full) + 1, first_image)
