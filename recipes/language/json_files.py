"""Read JSON Lines, or a JSON array, one row at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from trainlib import UserError

_BLOCK = 2**16


def json_rows(stream: TextIO, file: Path) -> Iterator[tuple[str, Any]]:
    """Each row's place, such as "line 3", and its value. That of a blank line is None."""
    is_array = stream.read(_BLOCK).lstrip().startswith("[")
    stream.seek(0)
    return _array_rows(stream, file) if is_array else _line_rows(stream, file)


def _line_rows(stream: TextIO, file: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(stream, 1):
        try:
            yield f"line {number}", None if line.isspace() else json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{file}, line {number} is not a whole JSON object: {error.msg}. The file must "
                "have one object on each line, or be one array of objects."
            ) from None


def _array_rows(stream: TextIO, file: Path) -> Iterator[tuple[str, Any]]:
    reader, number = _Reader(stream), 0
    reader.take("[")
    while not reader.take("]"):
        number += 1
        try:
            if number > 1 and not reader.take(","):
                raise json.JSONDecodeError("Expecting ',' or ']' before it", "", 0)
            yield f"row {number}", reader.value()
        except json.JSONDecodeError as error:
            raise UserError(f"{file}, row {number} is not valid JSON: {error.msg}.") from None
    if reader.peek():
        raise UserError(
            f"{file} goes on after the end of its array. The file must have one object on each "
            "line, or be one array of objects."
        )


class _Reader:
    """Reads JSON values from a stream. `json.load` would hold the whole file in memory."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.text, self.position = stream, "", 0

    def _read_more(self) -> bool:
        rest = self.text[self.position :]
        more = self.stream.read(max(_BLOCK, len(rest)))
        self.text, self.position = rest + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while self.position < len(self.text) or self._read_more():
            if not (character := self.text[self.position]).isspace():
                return character
            self.position += 1
        return ""

    def take(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self.position += 1
        return is_next

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self.position = json.JSONDecoder().raw_decode(self.text, self.position)
                return value
            except json.JSONDecodeError:
                if not self._read_more():
                    raise
