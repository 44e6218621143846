"""From a table of files and labels to listings: which column is which, and each row's faults."""

import logging
import re
from pathlib import Path

from trainlib import UserError

from .columns import FILE_COLUMNS, LABEL_COLUMNS, SPLIT_COLUMNS, Line, find_column, header_and_rows
from .finding import Finder
from .listing import Labels, Listing, Row, is_image_name, split_named

log = logging.getLogger("trainlib")

_ZERO = re.compile(r"|0([.,]0*)?(e\+0+)?|false", re.IGNORECASE)
_ONE = re.compile(r"1([.,]0*)?(e\+0+)?|true", re.IGNORECASE)


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _file_column(file: Path, header: list[str], rows: list[Line], finder: Finder) -> int | None:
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


def _split_column(header: list[str], rows: list[Line]) -> int | None:
    column = find_column(header, SPLIT_COLUMNS)
    return column if any(split_named(_cell(cells, column)) for _, cells in rows) else None


def _row_labels(
    file: Path, header: list[str], rows: list[Line], labels: Labels, taken: set[int | None]
) -> list[str]:
    """Each row's label, or "". The `taken` columns hold something else."""
    if not labels.needed:
        return [""] * len(rows)
    column = find_column(header, (labels.column,) if labels.column else LABEL_COLUMNS)
    others = [i for i, cell in enumerate(header or rows[0][1]) if cell and i not in taken]
    marks: list[int] = []
    if column is None and not labels.column:
        if not others:
            return [""] * len(rows)
        known = [i for i in others if all(_cell(cells, i) in labels.classes for _, cells in rows)]
        marks = [i for i in others if header and _is_mostly_marks(rows, i)]
        if len(others) > 1 and marks == others:
            return [_one_hot_label(file, header, row, marks) for row in rows]
        if len(others) == 1 or len(known) == 1:
            column = (known or others)[0]
    if column is None:
        rest = ", ".join(header[i] for i in others if i not in marks) if len(marks) > 1 else ""
        raise UserError(
            f"{file}: which column holds the label? Name it 'label', or set data.label_column to "
            f"one of: {', '.join(header) or '(there is no header)'}."
            + (f" To have the columns of 0 and 1 read as one-hot, remove: {rest}." if rest else "")
        )
    return [_cell(cells, column) for _, cells in rows]


def _is_mostly_marks(rows: list[Line], column: int) -> bool:
    cells = (_cell(cells, column) for _, cells in rows)
    return sum(bool(_ZERO.fullmatch(c) or _ONE.fullmatch(c)) for c in cells) > len(rows) / 2


def _one_hot_label(file: Path, header: list[str], row: Line, columns: list[int]) -> str:
    line, cells = row
    marked = []
    for column in columns:
        if _ONE.fullmatch(cell := _cell(cells, column)):
            marked.append(header[column])
        elif not _ZERO.fullmatch(cell):
            raise UserError(
                f"{file}, line {line}: {header[column]} is '{cell}', where one-hot columns hold 0 "
                "or 1. If one column holds the label, name it in data.label_column."
            )
    if len(marked) > 1:
        raise UserError(
            f"{file}, line {line}, marks several labels: {', '.join(marked)}. This recipe gives "
            "each image one class. To learn one column's 0 and 1, name it in data.label_column."
        )
    return marked[0] if marked else ""


def read_label_files(files: dict[str, Path], labels: Labels) -> dict[str, Listing]:
    """A file for each split, or one for "all". Paths count from the file's folder."""
    found: dict[str, list[Row]] = {}
    seen: dict[Path, tuple[str, str]] = {}
    repeats = 0
    for usual_split, file in files.items():
        finder = Finder(file.parent)
        header, rows = header_and_rows(file, finder.names_image)
        rows = [row for row in rows if row[1] != header] or rows  # Joined files repeat it.
        at_file, at_split = _file_column(file, header, rows, finder), _split_column(header, rows)
        row_labels = _row_labels(file, header, rows, labels, {at_file, at_split})
        width = len(header or rows[0][1])
        for (line, cells), label in zip(rows, row_labels, strict=True):
            name = _cell(cells, at_file).replace("\\", "/")
            split = usual_split if at_split is None else _cell(cells, at_split)
            split = split_named(split) or split
            path, fault = finder.find(name, split) if name else (file.parent, "names no file")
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
        log.info(f"{repeats} row(s) repeat an earlier one, and count once.")
    return {split: Listing.of_files(rows, has_label_cells=True) for split, rows in found.items()}
