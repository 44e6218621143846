"""Read a CSV or TSV file as people and spreadsheets save it, one row at a time."""

import csv
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from trainlib.errors import UserError
from trainlib.text import open_text

_CURE = "Put quotes around a cell that holds a delimiter or a quote, and double a quote inside it."


def read_table(
    file: Path, columns: Sequence[str], *, at_least: int = 1, has_texts: bool = False
) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Each row's line and its cells by name, below a header with `at_least` of the `columns`."""

    def named(cells: list[str]) -> list[str]:
        names = [cell.strip() for cell in cells]  # Beside a 'text', a 'Text' stays another column.
        missing = {_fold(name): name for name in columns if name not in names}
        return [missing.get(_fold(name), name) for name in names]

    def is_header(cells: list[str]) -> bool:
        return len(set(columns) & set(named(cells))) >= at_least

    rows = read_rows(file, is_header, has_texts=has_texts)
    line, header = next(((n, named(cells)) for n, cells in rows if is_header(cells)), (0, []))
    for name in columns:
        if header.count(name) > 1:
            raise UserError(f"{file}, line {line} has two columns '{name}'. Rename or delete one.")
    names = set(map(_fold, header))
    for line, cells in rows:
        if len(names) > 1 and set(map(_fold, cells)) == names:  # One word may well be a text.
            raise UserError(f"{file}, line {line} repeats the header. Delete that line.")
        if any(map(str.strip, cells[len(header) :])):
            raise UserError(f"{file}, line {line} has more cells than the header. {_CURE}")
        yield line, dict(zip_longest(header, cells[: len(header)]))


def read_rows(
    file: Path,
    is_known: Callable[[list[str]], bool],
    delimiters: str = "\0\t,;|",  # No text holds the first, so it leaves a single column uncut.
    *,
    has_texts: bool = False,  # Then cells keep their spaces, and a TSV file need not use quotes.
) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells, titles too. There are none unless one of the first is known."""
    csv.field_size_limit(2**31 - 1)  # By default, a cell may have 128 KB.
    with open_text(file) as stream:
        titles: list[str] = []
        for top in islice(stream, 50):
            if fitting := [each for each in delimiters if is_known(_cut(top, each))]:
                break
            titles.append(top)
        else:
            return
        delimiter = max(fitting, key=lambda each: len(_cut(top, each)))
        yield from enumerate((_cut(title, delimiter) for title in titles), 1)

        is_spaced = not has_texts or top.count(f"{delimiter} ") == top.count(delimiter) > 0
        form: dict[str, Any] = {
            "delimiter": delimiter,
            "skipinitialspace": is_spaced,
            "strict": True,
        }
        if has_texts and file.suffix.lower() == ".tsv":
            with open_text(file) as trial:
                try:
                    deque(csv.reader(islice(trial, len(titles), None), **form), 0)
                except csv.Error:
                    form["quoting"] = csv.QUOTE_NONE
        reader = csv.reader(chain([top], stream), **form)
        line = len(titles) + 1
        suspect = 0  # The first line with a cell that looks like rows between two stray quotes.
        uses_quotes = False  # A text may look so too, in a file that plainly quotes its texts.
        try:
            for cells in reader:
                for cell in cells:
                    if "\n" in cell and _holds_rows(cell, delimiter, len(cells), has_texts):
                        suspect = suspect or line
                    elif "\n" in cell or cell.startswith('"'):
                        uses_quotes = has_texts
                if suspect and not has_texts:
                    break
                if any(map(str.strip, cells)):
                    yield line, cells
                line = len(titles) + reader.line_num + 1
        except csv.Error:
            suspect = line
            uses_quotes = False
        if suspect:
            message = (
                f"{file}, line {suspect}: a quote is not closed at the end of its cell, or it "
                f"joins lines that look like rows. {_CURE} If those lines are one text, JSON "
                "lines leave no doubt."
            )
            if not uses_quotes:
                raise UserError(message)
            logging.getLogger("trainlib").warning(message)


def _fold(name: str) -> str:
    """Return a column's name in one spelling. Joined files keep their byte-order marks."""
    return name.strip('\ufeff" ').casefold().replace(" ", "_")


def _cut(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _holds_rows(cell: str, delimiter: str, width: int, is_text: bool) -> bool:
    """Return whether a cell looks like all that lies between two stray quotes in other rows."""
    breaks = sum(map(bool, cell.split("\n")[1:]))
    delimiters = breaks * (width - 1)
    if is_text:  # A comma before a space is punctuation.
        return 0 < delimiters == cell.replace(", ", "").count(delimiter)
    return breaks > 0 and cell.count(delimiter) >= delimiters
