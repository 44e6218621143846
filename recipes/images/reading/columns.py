"""A label file's header and rows, and the usual names of its columns."""

import re
import zipfile
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from trainlib import UserError
from trainlib.readers.tables import read_rows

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


def header_and_rows(
    file: Path, names_image: Callable[[str], bool], most_rows: int | None = None
) -> tuple[list[str], list[Line]]:
    """The header, which may be empty, and the rows under it. Titles above it are left out.

    `names_image` looks a cell up on the disk, for a table with no usual header and no extensions.
    """
    if zipfile.is_zipfile(file):  # An .xlsx that was renamed.
        raise spreadsheet_error(file)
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


def _names(header: list[str], names: tuple[str, ...]) -> bool:
    return find_column(header, names) is not None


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
    start = _first_row(rows, first, is_image)
    above = rows[start - 1][1] if start else []  # It is a header if it is as full.
    is_header = sum(map(bool, above)) >= max(2, sum(map(bool, rows[start][1])))
    return above if is_header else [], rows[start:]


def _first_row(rows: list[Line], first_image: int, is_image: Callable[[str], bool]) -> int:
    """Where images are known by being on the disk, rows whose file is missing may come first."""
    if is_image is is_image_name:
        return first_image
    width = sum(map(bool, rows[first_image][1]))
    full = (i for i, (_, cells) in enumerate(rows) if sum(map(bool, cells)) >= width)
    return min(next(full) + 1, first_image)
