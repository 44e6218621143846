"""The lines or rows of a file or a dataset, and the part of them that is held out."""

import io
import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO

import datasets
import pyarrow

from trainlib.data.hashing import hash_files
from trainlib.errors import UserError
from trainlib.readers.tables import read_table
from trainlib.readers.text.arrow import find_dataset, parquet_rows, without_fillers
from trainlib.readers.text.cache import Row, cached
from trainlib.readers.text.conversations import LAYOUTS, chat_columns, take_conversation, text_keys
from trainlib.text import open_text

_TABLES = (".csv", ".tsv")
_ROWS = (".jsonl", ".ndjson", ".json", ".parquet", *_TABLES)
# With an object's first key, perhaps below comments or a code fence.
_STARTS_AS_JSON = re.compile(r"""(\s*+(#|//|```).*\n)*+[\s\[]*\{\s*["'][^"'\n]*["']\s*:""")
_PIECE = 2**13  # Characters. A longer line of plain text is kept as several pieces.
_SCHEMA = pyarrow.schema(
    {
        "text": "string",  # For a conversation, this is JSON.
        "row": "int64",
        "place": "string",  # Such as "line 3".
        "unused": pyarrow.list_(pyarrow.string()),  # The row's other keys that hold text.
        "is_chat": "bool",
    }
)


def read_corpus(path: str, column: str) -> "Corpus":
    """Read a file or a dataset. `column` is the key of each row's text, or of its messages."""
    file = Path(path).expanduser().absolute()
    suffix = file.suffix.lower()
    is_plain_text = False
    if file.is_file():
        content_hash = hash_files(file)
        is_plain_text = suffix not in _ROWS and _is_plain_text(file)
        if suffix == ".parquet":
            rows = _numbered(parquet_rows(file))
        elif suffix in _TABLES:
            table = read_table(file, chat_columns(column), has_texts=True)
            rows = ((f"line {line}", row) for line, row in table)
        else:
            rows = _json_rows(file)
    elif suffix not in (*_ROWS, ".txt") and (dataset := find_dataset(path)):
        content_hash = hash_files(*(each["filename"] for each in dataset.cache_files))
        rows = _numbered(without_fillers(row, dataset.features) for row in dataset)
    else:
        raise UserError(f"{file} is not a file with text in it.")
    pieces = (
        _pieces_of_lines(open_text(file)) if is_plain_text else _pieces_of_rows(rows, path, column)
    )
    key = content_hash, suffix, column
    return Corpus(cached(pieces, _SCHEMA, key), path, is_plain_text, key)


def corpus_of(content: str | list[Row], name: str) -> "Corpus":
    """Return a corpus in memory, of running text or of rows as a JSON file has them."""
    if isinstance(content, str):
        pieces = _pieces_of_lines(io.StringIO(content))
    else:
        pieces = _pieces_of_rows(_numbered(content), name, "text")
    return Corpus(cached(pieces, _SCHEMA, (None,)), name, isinstance(content, str), (None,))


@dataclass
class Corpus:
    """Pieces of text, each with the number of its row. A blank line of JSON has the text None."""

    pieces: datasets.Dataset
    name: str  # For messages.
    is_plain_text: bool  # Then its rows are lines of running text, and not documents.
    key: tuple[Any, ...]  # For the cache: the file's checksum or None, and how it was read.

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Yield each piece's row and its text."""
        return self.texts_with("row")

    def texts_with(self, *columns: str) -> Iterator[Any]:
        """Yield each piece's values in these columns, followed by its text."""
        for batch in self.pieces.data.table.select([*columns, "text"]).to_batches():
            for values in zip(*batch.to_pydict().values(), strict=True):
                if values[-1] is not None:
                    yield values

    @property
    def is_chat(self) -> bool:
        return True in self.pieces.unique("is_chat")

    def hold_out(self, share: float) -> tuple["Corpus", "Corpus"]:
        """Return the beginning, and this share of the rows from the end."""
        pieces = self.pieces
        rows = pieces[-1]["row"] + 1
        size = len(pieces)
        last_text = size - 1  # Blank lines at the end would be nothing to validate on.
        while last_text and not (pieces[last_text]["text"] or "").strip():
            last_text -= 1
        if self.is_plain_text and not round(share * rows):  # It may be one very long line.
            cut = min(size - max(1, round(share * size)), last_text)
        else:
            first_row = min(rows - max(1, round(share * rows)), pieces[last_text]["row"])
            cut = bisect_left(pieces, first_row, key=lambda piece: piece["row"])
        if cut < 1:
            raise UserError(f"{self.name} has too few lines to hold some out. Set data.val_path.")
        return self._part(0, cut), self._part(cut, size)

    def _part(self, start: int, stop: int) -> "Corpus":
        return replace(
            self, pieces=self.pieces.select(range(start, stop)), key=(*self.key, start, stop)
        )


def _is_plain_text(file: Path) -> bool:
    """Return False for JSON, which people save under many names."""
    with open_text(file) as stream:
        start = stream.read(_PIECE)
    if not start or "\0" in start[:1024]:
        raise UserError(f"{file} is not a file with text in it. If it is compressed, unpack it.")
    return not _STARTS_AS_JSON.match(start)


def _pieces_of_lines(source: AbstractContextManager[TextIO]) -> Iterator[Row]:
    row = 0
    with source as stream:
        while text := stream.readline(_PIECE):
            yield {"row": row, "text": text, "place": f"line {row + 1}"}
            row += text.endswith("\n")


def _numbered(rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _pieces_of_rows(rows: Iterator[tuple[str, Any]], name: str, column: str) -> Iterator[Row]:
    """Yield a piece for each row, which comes with its place. A blank line has the value None."""
    kinds = set()
    for row, (place, value) in enumerate(rows):
        if value is None:
            yield {"row": row, "text": None}
            continue
        try:
            piece = _piece_of(value, column)
            kinds.add(piece["is_chat"])
            if len(kinds) > 1:
                raise UserError("A file cannot have both conversations and documents.")
            piece["text"].encode()  # JSON can hold half of a character, and no tokenizer can.
        except (UserError, UnicodeError, RecursionError, TypeError) as error:
            # The last two are from JSON: a row that is nested too deeply, or a date in Parquet.
            raise UserError(f"{name}, {place}: {error}") from None
        yield piece | {"row": row, "place": place}
    if not kinds:
        raise UserError(f"{name} has no rows with '{column}': see data.column.")


def _piece_of(value: Any, column: str) -> Row:
    """Return a row's document or conversation, and the keys that are left out of it."""
    given = value if isinstance(value, dict) else {column: value}
    row = {key: item for key, item in given.items() if item is not None}
    conversation = take_conversation(row, column)
    text = json.dumps(conversation, ensure_ascii=False) if conversation else row.pop(column, None)
    if not isinstance(text, str):
        raise UserError(
            f"It has no text under '{column}': see data.column. Its keys are: {', '.join(given)}. "
            f"A conversation needs {LAYOUTS}. If the rows are inside one object, as in "
            '{"data": [...]}, save that array alone.'
        )
    return {
        "text": text,
        "is_chat": bool(conversation),
        "unused": text_keys(row),
    }


def _json_rows(file: Path) -> Iterator[tuple[str, Any]]:
    """Yield the rows of JSON lines, or those of an array, which is read into memory."""
    with open_text(file) as stream:
        first = next(filter(None, map(str.strip, stream)), "{}")
        stream.seek(0)
        if re.fullmatch(r'[^\[].*[}"]', first):  # The first line is a whole row.
            for line, text in enumerate(stream, 1):
                yield f"line {line}", _parse_json(text.strip() or "null", file, line)
        else:
            whole = _parse_json(stream.read(), file, 1)
            yield from _numbered(whole if isinstance(whole, list) else [whole])


def _parse_json(text: str, file: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise UserError(
            f"{file}, line {line} is not valid JSON: {str(error).replace('line 1 ', '')}. The file "
            "must have one object on each line, or be one array of objects."
        ) from None
