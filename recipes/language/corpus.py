"""A file's lines or rows, as text on the disk, and the part of them that is held out."""

import json
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, TextIO

import datasets

from trainlib import UserError, hash_files, open_text
from trainlib.readers.tables import read_table

from .cache import cached
from .conversations import Conversation, chat_columns, conversation_in
from .json_files import json_rows

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_PIECE = 2**13  # Characters. A longer row is kept as several pieces with the same row number.
_FEATURES = datasets.Features(
    row=datasets.Value("int64"),
    text=datasets.Value("string"),  # For a conversation, this is JSON.
    chat_place=datasets.Value("string"),  # Only a conversation has one, such as "line 3".
)


@dataclass
class Corpus:
    """Pieces of text, each with the number of its row. A blank line of JSON has the text None."""

    pieces: datasets.Dataset
    name: str  # For messages.
    is_plain_text: bool  # Then its rows are lines of running text, and not documents.
    content_hash: str | None = None
    key: tuple[str, ...] = ()  # What tells these pieces from all others, for the cache.

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Each piece's row, counted from this part's first, and its text."""
        first = self.pieces[0]["row"]
        for batch in self.pieces.iter(256):
            for row, text in zip(batch["row"], batch["text"], strict=True):
                if text is not None:
                    yield row - first, text

    @property
    def is_chat(self) -> bool:
        for piece in self.pieces:
            if piece["text"] is not None:
                return piece.get("chat_place") is not None
        return False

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


def read_corpus(path: str, column: str) -> Corpus:
    if not (file := Path(path).expanduser().absolute()).is_file() or not file.stat().st_size:
        raise UserError(f"{file} is not a file with text in it.")
    content_hash, suffix = hash_files(file), file.suffix.lower()
    key = content_hash, suffix, column
    pieces = cached(partial(_pieces_of, file, column), _FEATURES, key=key, rows_in_memory=1000)
    return Corpus(pieces, path, suffix not in _JSON + _TABLES, content_hash, key)


def _pieces_of(file: Path, column: str) -> Iterator[dict[str, Any]]:
    with open_text(file) as stream:
        if "\0" in stream.read(1024):
            raise UserError(f"{file} is not text, JSON or CSV. If it is compressed, unpack it.")
        stream.seek(0)
        if file.suffix.lower() in _JSON:
            pieces = _pieces_of_rows(json_rows(stream, file), file, column)
        elif file.suffix.lower() in _TABLES:
            pieces = _pieces_of_rows(_table_rows(file, column), file, column)
        else:
            pieces = _pieces_of_lines(stream)
        if (first := next(pieces, None)) is None:
            raise UserError(f"{file} has no rows.")
        yield first
        yield from pieces


def _table_rows(file: Path, column: str) -> Iterator[tuple[str, Any]]:
    line = None
    for line, cells in read_table(file, chat_columns(column), has_texts=True):
        yield f"line {line}", cells
    if line is None:
        raise UserError(
            f"{file} has no rows below a header that names '{column}': see data.column."
        )


def _pieces_of_lines(stream: TextIO) -> Iterator[dict[str, Any]]:
    row = 0
    while text := stream.readline(_PIECE):
        yield {"row": row, "text": text}
        if text.endswith("\n"):
            row += 1


def _pieces_of_rows(
    rows: Iterator[tuple[str, Any]], file: Path, column: str
) -> Iterator[dict[str, Any]]:
    kinds = set()
    for row, (place, value) in enumerate(rows):
        if value is None:
            yield {"row": row, "text": None}
            continue
        where = f"{file}, {place}"
        if conversation := conversation_in(value, column, where):
            text, chat_place = json.dumps(conversation, ensure_ascii=False), place
        else:
            text, chat_place = _text_of(value, column, where), None
        kinds.add(conversation is None)
        if len(kinds) > 1:
            raise UserError(f"{where}: a file cannot have both conversations and documents.")
        _check_characters(text, where)
        for start in range(0, max(1, len(text)), _PIECE):
            yield {"row": row, "text": text[start : start + _PIECE], "chat_place": chat_place}


def _text_of(value: Any, column: str, where: str) -> str:
    text = value.get(column) if isinstance(value, dict) else value
    if not isinstance(text, str):
        keys = f" Its keys are: {', '.join(value)}." if isinstance(value, dict) else ""
        raise UserError(
            f"{where} has no text under '{column}': see data.column.{keys} A conversation needs "
            "'messages', or 'prompt' and 'completion'."
        )
    return text


def _check_characters(text: str, where: str) -> None:
    """JSON can hold half of an emoji, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where} has half of a character: {text[error.start]!a}.") from None
