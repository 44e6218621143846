"""The lines or rows of a file or a dataset, and the part of them that is held out."""

import io
import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, TextIO

import datasets

from trainlib.data.hashing import hash_files
from trainlib.errors import UserError
from trainlib.readers import tables
from trainlib.readers.files import hash_facts
from trainlib.readers.text.arrow import find_dataset, numbered_rows, parquet_rows
from trainlib.readers.text.conversations import LAYOUTS, Conversation, chat_columns, conversation_in
from trainlib.text import open_text

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_ROWS = (*_JSON, *_TABLES, ".parquet")
_PIECE = 2**13  # Characters. A longer row is kept as several pieces with the same row number.
_BLOCK = 2**16  # A JSON array is read this many characters at a time.
_FEATURES = datasets.Features(
    row=datasets.Value("int64"),
    text=datasets.Value("string"),  # For a conversation, this is JSON.
    chat_place=datasets.Value("string"),  # Only a conversation has one, such as "line 3".
)


def read_corpus(path: str, column: str) -> "Corpus":
    """`column` is the key or the column of each row's text, or of its messages."""
    file = Path(path).expanduser().absolute()
    suffix = file.suffix.lower()
    if file.is_file() and file.stat().st_size:
        content_hash, is_plain_text = hash_files(file), suffix not in _ROWS
        generate = partial(_pieces_of, file, column)
    elif suffix not in (*_ROWS, ".txt") and (dataset := find_dataset(path)):
        content_hash = hash_files(*(each["filename"] for each in dataset.cache_files))
        generate, is_plain_text = partial(_pieces_of_dataset, dataset, path, column), False
    else:
        raise UserError(f"{file} is not a file with text in it.")
    key = content_hash, suffix, column
    pieces = cached(generate, _FEATURES, key, rows_in_memory=1000)
    return Corpus(pieces, path, is_plain_text, content_hash, key)


def corpus_of(content: str | list[dict[str, Any]], name: str) -> "Corpus":
    """From running text, or from rows as a JSON file has them. It is kept in memory."""
    if isinstance(content, str):
        pieces = _pieces_of_lines(io.StringIO(content))
    else:
        rows = ((f"row {number}", row) for number, row in enumerate(content, 1))
        pieces = _pieces_of_rows(rows, name, "text")
    return Corpus(datasets.Dataset.from_list(list(pieces)), name, isinstance(content, str))


@dataclass
class Corpus:
    """Pieces of text, each with the number of its row. A blank line of JSON has the text None."""

    pieces: datasets.Dataset
    name: str  # For messages.
    is_plain_text: bool  # Then its rows are lines of running text, and not documents.
    content_hash: str | None = None
    key: tuple[str, ...] = ()  # What tells these pieces from all others, for the cache.

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Each piece's row and its text."""
        for batch in self.pieces.iter(256):
            for row, text in zip(batch["row"], batch["text"], strict=True):
                if text is not None:
                    yield row, text

    @property
    def is_chat(self) -> bool:
        places = (piece.get("chat_place") for piece in self.pieces if piece["text"] is not None)
        return next(places, None) is not None

    def conversations(self) -> Iterator[tuple[str, Conversation]]:
        """Each one with its place in the file."""
        for (_, place), pieces in groupby(self.pieces, itemgetter("row", "chat_place")):
            if place is not None:
                yield place, json.loads("".join(piece["text"] for piece in pieces))

    def hold_out(self, share: float) -> tuple["Corpus", "Corpus"]:
        """The beginning, and this share of the rows from the end."""
        pieces = self.pieces
        rows, size = pieces[-1]["row"] + 1, len(pieces)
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
        train, val = pieces.select(range(cut)), pieces.select(range(cut, size))
        return (
            replace(self, pieces=train, key=(*self.key, f"before {cut}")),
            replace(self, pieces=val, key=(*self.key, f"from {cut}")),
        )


def cached(
    generate: Callable[[], Iterator[dict[str, Any]]],
    features: datasets.Features,
    key: tuple[str | int, ...],
    rows_in_memory: int,
) -> datasets.Dataset:
    """Keep the rows on the disk. `key` must hold all that they depend on, except this code."""
    code = hash_files(*sorted(Path(__file__).parent.glob("*.py")), tables.__file__)
    datasets.disable_progress_bars()
    try:
        return datasets.Dataset.from_generator(
            generate, features, fingerprint=hash_facts(code, key), writer_batch_size=rows_in_memory
        )
    except datasets.exceptions.DatasetGenerationError as error:
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        raise


def _pieces_of_dataset(rows: datasets.Dataset, name: str, column: str) -> Iterator[dict[str, Any]]:
    return _pieces_of_rows(numbered_rows(rows, rows.features), name, column)


def _pieces_of(file: Path, column: str) -> Iterator[dict[str, Any]]:
    if file.suffix.lower() == ".parquet":
        yield from _pieces_of_rows(parquet_rows(file), file, column)
        return
    with open_text(file) as stream:
        if "\0" in (start := stream.read(_BLOCK))[:1024]:
            raise UserError(f"{file} is not text. If it is compressed, unpack it.")
        stream.seek(0)
        if file.suffix.lower() in _JSON:
            read = _json_array if start.lstrip().startswith("[") else _json_lines
            yield from _pieces_of_rows(read(stream, file), file, column)
        elif file.suffix.lower() in _TABLES:
            table = tables.read_table(file, chat_columns(column), has_texts=True)
            yield from _pieces_of_rows(((f"line {n}", row) for n, row in table), file, column)
        elif start:
            yield from _pieces_of_lines(stream)
        else:
            raise UserError(f"{file} is not a file with text in it.")


def _pieces_of_lines(stream: TextIO) -> Iterator[dict[str, Any]]:
    row = 0
    while text := stream.readline(_PIECE):
        yield {"row": row, "text": text}
        if text.endswith("\n"):
            row += 1


def _pieces_of_rows(
    rows: Iterator[tuple[str, Any]], file: Path | str, column: str
) -> Iterator[dict[str, Any]]:
    """Each row comes with its place, such as "line 3". That of a blank line has the value None."""
    kinds = set()
    for row, (place, value) in enumerate(rows):
        if value is None:
            yield {"row": row, "text": None}
            continue
        where = f"{file}, {place}"
        try:
            text, is_chat = _text_of(value, column)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        kinds.add(is_chat)
        if len(kinds) > 1:
            raise UserError(f"{where}: a file cannot have both conversations and documents.")
        if half := re.search(r"[\ud800-\udfff]", text):  # JSON can hold it, and no tokenizer can.
            raise UserError(f"{where} has half of a character: {half[0]!a}.")
        chat_place = place if is_chat else None
        for start in range(0, max(1, len(text)), _PIECE):
            yield {"row": row, "text": text[start : start + _PIECE], "chat_place": chat_place}
    if not kinds:
        raise UserError(f"{file} has no rows with '{column}': see data.column.")


def _text_of(row: Any, column: str) -> tuple[str, bool]:
    """Its document or, as JSON, its conversation, and whether it is the latter."""

    def refuse(value: Any) -> None:
        raise UserError(f"{value!r:.60} is neither text nor a number.")

    if conversation := conversation_in(row, column):
        return json.dumps(conversation, ensure_ascii=False, default=refuse), True
    if isinstance(text := row.get(column) if isinstance(row, dict) else row, str):
        return text, False
    keys = f" Its keys are: {', '.join(row)}." if isinstance(row, dict) else ""
    raise UserError(
        f"It has no text under '{column}': see data.column.{keys} A conversation needs {LAYOUTS}."
    )


def _json_lines(stream: TextIO, file: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(stream, 1):
        try:
            yield f"line {number}", None if line.isspace() else json.loads(line)
        except json.JSONDecodeError as error:
            raise _invalid_json(file, f"line {number}", error.msg) from None


def _json_array(stream: TextIO, file: Path) -> Iterator[tuple[str, Any]]:
    """One row at a time, since `json.load` would hold the whole file in memory."""
    text, number = stream.read(_BLOCK).lstrip().removeprefix("["), 1
    while not (end := re.match(r"\s*\]", text)):
        try:
            if not (before := re.match(r"\s*,\s*" if number > 1 else r"\s*", text)):
                raise json.JSONDecodeError("Expecting ',' or ']' before it", "", 0)
            value, stop = json.JSONDecoder().raw_decode(text, before.end())
        except json.JSONDecodeError as error:  # The row may go on in what is not yet read.
            if not (more := stream.read(max(_BLOCK, len(text)))):
                raise _invalid_json(file, f"row {number}", error.msg) from None
            text += more
        else:
            yield f"row {number}", value
            text, number = text[stop:], number + 1
    if text[end.end() :].strip() or any(map(str.strip, stream)):
        raise _invalid_json(file, f"row {number}", "The array has ended before it")


def _invalid_json(file: Path, place: str, cause: str) -> UserError:
    return UserError(
        f"{file}, {place} is not valid JSON: {cause}. The file must have one object on each "
        "line, or be one array of objects."
    )
