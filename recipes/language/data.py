"""`build_data`: from a file of text, JSON or CSV to samples of tokens."""

import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import datasets
from datasets.fingerprint import Hasher

from trainlib import UserError

from .blocks import blocks_of
from .cache import cached
from .corpus import Corpus, read_corpus
from .pretrained import load_tokenizer

log = logging.getLogger("trainlib")

_BUFFER = 2**18  # The tokens that are gathered before they are written to the cache.
_FEATURES = datasets.Features(tokens=datasets.List(datasets.Value("int32")))


@dataclass
class Blocks:
    """Each sample is up to `length` + 1 token ids: the inputs, and shifted by one, the targets."""

    rows: datasets.Dataset
    tokenizer: str | None
    length: int
    content_hash: str | None = None  # Of the file, so that an edited one makes another run.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> list[int]:
        return list(self.rows[index]["tokens"])


def build_data(
    path: str | None = None,  # A file of text, JSON, JSON Lines, CSV or TSV. Default: made-up sums.
    val_path: str | None = None,  # Default: the end of `path` is held out.
    holdout: float = 0.05,  # As a share of the lines or rows.
    tokenizer: str | None = None,  # Usually the model's name. Default: bytes.
    column: str = "text",  # The key or column of each row's text.
    length: int = 128,  # The most tokens that the model sees at once.
    pack: bool = True,  # Fill blocks with running text. If false, each line is padded on its own.
) -> dict[str, Blocks]:
    if length < 2 or not 0 < holdout < 1:
        raise UserError("data.length must be at least 2, and data.holdout between 0 and 1.")
    corpus = read_corpus(path, column) if path else made_up_sums()
    train, val = (corpus, read_corpus(val_path, column)) if val_path else corpus.hold_out(holdout)

    data, encoder = {}, load_tokenizer(tokenizer)
    encoder_hash = Hasher.hash(encoder)  # Now, since using a tokenizer changes its state.
    for split, part in {"train": train, "val": val}.items():
        generate = partial(_samples, part, split, encoder, length, pack)
        if part.content_hash is None:
            rows = datasets.Dataset.from_list(list(generate()), _FEATURES)
        else:
            key = [*part.key, encoder_hash, length, pack]
            rows = cached(generate, _FEATURES, key=key, rows_in_memory=1 + _BUFFER // length)
        data[split] = Blocks(rows, tokenizer, length, part.content_hash)
    counts = ", ".join(f"{len(blocks):,} {split}" for split, blocks in data.items())
    log.info(f"{'blocks':<11}{counts}; up to {length} tokens each")
    return data


def made_up_sums() -> Corpus:
    terms = [divmod(number, 70) for number in random.sample(range(70 * 70), 70 * 70)]
    lines = [f"{a} plus {b} is {a + b}.\n" for a, b in terms]
    pieces = datasets.Dataset.from_dict({"row": range(len(lines)), "text": lines})
    return Corpus(pieces, "The made-up text", is_plain_text=True)


def _samples(
    corpus: Corpus, split: str, tokenizer: Any, length: int, pack: bool
) -> Iterator[dict[str, Any]]:
    is_empty = True
    for block in blocks_of(corpus, tokenizer, length, pack):
        is_empty = False
        yield {"tokens": block}
    if is_empty:
        raise UserError(f"{corpus.name} has too little text for the '{split}' split.")
