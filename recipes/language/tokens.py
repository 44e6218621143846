"""Tokenize documents of any length in bounded memory, with the tokens that they have as a whole.

A tokenizer takes over a hundred bytes for each character of the text that it is given.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_MOST_CHARACTERS = 2**18  # In a chunk, and about as many in one call of the tokenizer.
_CONTEXT = 256  # The characters on each side of a cut that can bear on the tokens there.


class _Chunk(NamedTuple):
    document: int
    text: str
    repeated: int  # How many of its first tokens belong to the chunk before it.


def encode(tokenizer: Any, text: str | list[str]) -> Any:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def start_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer itself puts before each input: its BOS token, or often nothing."""
    plain, whole = encode(tokenizer, "a"), tokenizer("a")["input_ids"]
    return list(whole[: whole.index(plain[0])]) if plain else []


def encode_documents(
    tokenizer: Any, documents: Iterable[tuple[int, Iterable[str]]]
) -> Iterator[tuple[int, list[int]]]:
    """From each document's number and pieces of text, to its number and tokens, in parts."""
    batch: list[_Chunk] = []
    characters = 0
    for number, pieces in documents:
        for chunk in _chunks(tokenizer, number, pieces):
            batch.append(chunk)
            characters += len(chunk.text)
            if characters >= _MOST_CHARACTERS or len(batch) == 1000:
                yield from _encode_batch(tokenizer, batch)
                batch, characters = [], 0
    if batch:
        yield from _encode_batch(tokenizer, batch)


def _encode_batch(tokenizer: Any, batch: list[_Chunk]) -> Iterator[tuple[int, list[int]]]:
    encoded = encode(tokenizer, [chunk.text for chunk in batch])
    for chunk, tokens in zip(batch, encoded, strict=True):
        yield chunk.document, tokens[chunk.repeated :]


def _chunks(tokenizer: Any, document: int, pieces: Iterable[str]) -> Iterator[_Chunk]:
    """A chunk repeats the end of the one before, since many tokenizers mark a text's start."""
    text, repeated = "", 0
    for piece in pieces:
        text += piece
        while len(text) > _MOST_CHARACTERS + _CONTEXT:
            cut, context = _find_cut(tokenizer, text)
            yield _Chunk(document, text[:cut], repeated)
            text, repeated = context + text[cut:], len(encode(tokenizer, context))
    yield _Chunk(document, text, repeated)


def _find_cut(tokenizer: Any, text: str) -> tuple[int, str]:
    """A place where what follows does not change the tokens before it, and the text before it."""
    for cut in range(_MOST_CHARACTERS, _MOST_CHARACTERS - _CONTEXT, -1):
        before, after = text[cut - _CONTEXT : cut], text[cut : cut + _CONTEXT]
        alone, together = encode(tokenizer, [before, before + after])
        if together[: len(alone)] == alone:
            return cut, before
    return _MOST_CHARACTERS, ""
