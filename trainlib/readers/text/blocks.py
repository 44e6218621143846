"""Cut running text or documents of any length into blocks of tokens, in bounded memory.

A tokenizer takes over a hundred bytes for each character that it is given. So a long text goes
to it in chunks, which are cut where that leaves the tokens as they are in the whole.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, NamedTuple

from trainlib.readers.text.corpus import Corpus
from trainlib.readers.text.tokenizer import encode, start_tokens

_MOST_CHARACTERS = 2**18  # In a chunk, and about as many in one call of the tokenizer.
_CONTEXT = 256  # The characters on each side of a cut that can bear on the tokens there.


class _Chunk(NamedTuple):
    document: int
    text: str
    repeated: int  # How many of its first tokens belong to the chunk before it.


def blocks_of(corpus: Corpus, tokenizer: Any, length: int, pack: bool) -> Iterator[list[int]]:
    """A document ends with the end-of-text token. Packed plain text has no documents to end."""
    start, eos = start_tokens(tokenizer), tokenizer.eos_token_id
    end = [] if eos is None or (pack and corpus.is_plain_text) else [eos]
    chunks = (chunk for each in _documents(corpus, pack) for chunk in _chunks(tokenizer, *each))
    documents = (
        chain(chain.from_iterable(tokens for _, tokens in parts), end)
        for _, parts in groupby(_encode_chunks(tokenizer, chunks), itemgetter(0))
    )
    if pack:
        return _fill_blocks(documents, start, length)
    return (block for each in documents for block in _fill_blocks([each], start, length))


def _documents(corpus: Corpus, pack: bool) -> Iterator[tuple[int, Iterable[str]]]:
    """Each document's number, and its pieces of text."""
    is_one_text = pack and corpus.is_plain_text
    for number, pieces in groupby(corpus, lambda piece: 0 if is_one_text else piece[0]):
        texts: Iterator[str] = (text for _, text in pieces)
        if corpus.is_plain_text and not pack:
            if (first := next(texts) + next(texts, "")).isspace():
                continue
            texts = (text.rstrip("\n") for text in chain([first], texts))
        yield number, texts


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


def _encode_chunks(tokenizer: Any, chunks: Iterator[_Chunk]) -> Iterator[tuple[int, list[int]]]:
    """Each one's document and tokens. The tokenizer is much faster on many at once."""
    for first in chunks:
        batch, characters = [first], len(first.text)
        while characters < _MOST_CHARACTERS and len(batch) < 1000 and (chunk := next(chunks, None)):
            batch.append(chunk)
            characters += len(chunk.text)
        encoded = encode(tokenizer, [chunk.text for chunk in batch])
        for chunk, tokens in zip(batch, encoded, strict=True):
            yield chunk.document, tokens[chunk.repeated :]


def _fill_blocks(
    documents: Iterable[Iterable[int]], start: list[int], length: int
) -> Iterator[list[int]]:
    """Each block, and each document in it, begins with the tokenizer's `start`.

    A block's first token is no target. So where there is no `start`, blocks overlap by one token.
    """
    block, given = list(start), max(1, len(start))
    for document in documents:
        if len(block) + len(start) > length and block != start:
            yield block
            block = list(start)
        if block != start:
            block += start
        for token in document:
            block.append(token)
            if len(block) > length:
                yield block
                block = list(start) or [token]
    if len(block) > given:
        yield block
