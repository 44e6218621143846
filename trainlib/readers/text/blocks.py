"""Cut running text or documents of any length into blocks of tokens, in bounded memory.

A tokenizer takes over a hundred bytes for each character that it is given. So a long text goes
to it in chunks, which are cut where that leaves the tokens as they are in the whole.
"""

from collections.abc import Iterator
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from trainlib.readers.text.cache import batched
from trainlib.readers.text.corpus import Corpus
from trainlib.readers.text.tokenizer import encode, start_tokens

_MOST_CHARACTERS = 2**18  # In a chunk.
_CONTEXT = 256  # The characters on each side of a cut that can bear on the tokens there.

_Pieces = Iterator[tuple[int, str]]  # Each with the number of its document.


def blocks_of(corpus: Corpus, tokenizer: Any, length: int, pack: bool) -> Iterator[list[int]]:
    """Yield blocks of up to `length` + 1 tokens.

    Each block, and each document in it, begins with the tokenizer's start tokens. Where it has
    none, blocks overlap by one token, since a block's first token is no target. A document ends
    with the end-of-text token.
    """
    start = start_tokens(tokenizer)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pieces = iter(corpus)
    if corpus.is_plain_text and pack:  # It is one text, with no documents to end.
        pieces = ((0, text) for _, text in pieces)
        end = []
    elif corpus.is_plain_text:
        pieces = ((line, text.rstrip("\n")) for line, text in pieces if not text.isspace())

    block: list[int] = []
    given = max(1, len(start))  # A block's tokens that are no targets.
    for _, parts in groupby(_encode_chunks(tokenizer, pieces), itemgetter(0)):
        if not pack or len(block) + len(start) > length:
            if len(block) > given:
                yield block
            block = []
        if block != start:
            block += start
        for token in chain(chain.from_iterable(map(itemgetter(1), parts)), end):
            block.append(token)
            if len(block) > length:
                yield block
                block = list(start) or [token]
    if len(block) > given:
        yield block


def _encode_chunks(tokenizer: Any, pieces: _Pieces) -> Iterator[tuple[int, list[int]]]:
    """Yield each chunk's document and tokens. The tokenizer is much faster on many at once."""
    for batch in batched(_chunks(tokenizer, pieces), key=1):
        encoded = encode(tokenizer, [text for _, text, _ in batch])
        for (document, _, repeated), tokens in zip(batch, encoded, strict=True):
            yield document, tokens[repeated:]


def _chunks(tokenizer: Any, pieces: _Pieces) -> Iterator[tuple[int, str, int]]:
    """Yield each chunk's document, its text, and how many of its tokens the last chunk had too.

    A chunk repeats the end of the one before, since many tokenizers mark a text's start.
    """
    for document, own in groupby(pieces, itemgetter(0)):
        text = ""
        repeated = 0
        for _, piece in own:
            text += piece
            while len(text) > _MOST_CHARACTERS + _CONTEXT:
                cut, context = _find_cut(tokenizer, text)
                yield document, text[:cut], repeated
                text = context + text[cut:]
                repeated = len(encode(tokenizer, context))
        yield document, text, repeated


def _find_cut(tokenizer: Any, text: str) -> tuple[int, str]:
    """A place where what follows does not change the tokens before it, and the text before it."""
    for cut in range(_MOST_CHARACTERS, _MOST_CHARACTERS - _CONTEXT, -1):
        before = text[cut - _CONTEXT : cut]
        after = text[cut : cut + _CONTEXT]
        alone, together = encode(tokenizer, [before, before + after])
        if together[: len(alone)] == alone:
            return cut, before
    return _MOST_CHARACTERS, ""
