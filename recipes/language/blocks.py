"""Cut running text or documents into blocks of tokens."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from .corpus import Corpus
from .tokens import encode_documents, start_tokens

_PACKED_ROWS = 1000  # Packing starts anew after this many rows. Another number gives other blocks.


def blocks_of(corpus: Corpus, tokenizer: Any, length: int, pack: bool) -> Iterator[list[int]]:
    """A document ends with the end-of-text token. Packed plain text has no documents to end."""
    start, end = start_tokens(tokenizer), []
    if tokenizer.eos_token_id is not None and not (pack and corpus.is_plain_text):
        end = [tokenizer.eos_token_id]
    rows_together = _PACKED_ROWS if pack else 1
    encoded = encode_documents(tokenizer, _documents(corpus, pack))
    for _, group in groupby(encoded, lambda part: part[0] // rows_together):
        documents = (
            chain(chain.from_iterable(tokens for _, tokens in parts), end)
            for _, parts in groupby(group, itemgetter(0))
        )
        yield from _fill_blocks(documents, start, length)


def _documents(corpus: Corpus, pack: bool) -> Iterator[tuple[int, Iterable[str]]]:
    """Each document's first row, and its pieces of text."""
    rows_together = _PACKED_ROWS if pack and corpus.is_plain_text else 1
    for number, pieces in groupby(corpus, lambda piece: piece[0] // rows_together):
        texts: Iterator[str] = (text for _, text in pieces)
        if corpus.is_plain_text and not pack:
            if (first := next(texts) + next(texts, "")).isspace():
                continue
            texts = (text.rstrip("\n") for text in chain([first], texts))
        yield number * rows_together, texts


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
