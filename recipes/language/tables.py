"""Read a CSV or TSV file, one row at a time."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from trainlib import UserError

_MOST_TITLE_LINES = 20
_NO_DELIMITER = "\0"


def table_rows(stream: TextIO, file: Path, columns: list[str]) -> Iterator[tuple[str, Any]]:
    """Each row's place, such as "line 3", and its cells by name. Empty rows are left out.

    The header is the first line that names one of `columns`, in capitals or not.
    """
    csv.field_size_limit(2**31 - 1)  # By default, a cell may have 128 KB.
    spellings = {name.casefold(): name for name in columns}
    header_line, header, delimiter, is_spaced = _find_header(stream, file, spellings)
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    if file.suffix.lower() == ".tsv" and not _has_sound_quotes(stream, delimiter):
        # Many programs write TSV without quoting, so a quotation mark is a part of the text.
        reader = csv.reader(stream, delimiter=delimiter, quoting=csv.QUOTE_NONE)
    line = header_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise UserError(
                        f"{file}, line {line} has {len(cells)} cells, and the header has "
                        f"{len(header)}. Put quotes around a text that has {delimiter!r} in it."
                    )
                yield f"line {line}", dict(zip(header, cells, strict=False))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file}, line {line}: {error}. A quoted cell must end with a quotation mark, and "
            "one inside it must be doubled."
        ) from None


def _find_header(
    stream: TextIO, file: Path, spellings: dict[str, str]
) -> tuple[int, list[str], str, bool]:
    """The header's line number, its names, the delimiter, and whether a space follows each."""
    first = ""
    for number in range(1, _MOST_TITLE_LINES + 1):
        line = stream.readline(2**20)
        first = first or line.strip()
        for delimiter in (_NO_DELIMITER, "\t", ",", ";", "|"):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            if any(name.casefold() in spellings for name in names):
                # Beside a column 'text', one named 'Text' stays another.
                spellings = {key: name for key, name in spellings.items() if name not in names}
                header = [spellings.get(name.casefold(), name) for name in names]
                is_spaced = line.count(f"{delimiter} ") == line.count(delimiter) > 0
                return number, header, delimiter, is_spaced
    raise UserError(
        f"{file} has no column '{next(iter(spellings.values()))}': see data.column. "
        f"It begins with {first[:200]!r}."
    )


def _has_sound_quotes(stream: TextIO, delimiter: str) -> bool:
    start, is_sound = stream.tell(), False
    with suppress(csv.Error):
        for _ in csv.reader(stream, delimiter=delimiter, strict=True):
            pass
        is_sound = True
    stream.seek(start)
    return is_sound
