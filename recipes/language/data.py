"""`build_data`: from a file of text, JSON or CSV to samples of tokens."""

import json
import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import datasets
import numpy as np
from datasets.fingerprint import Hasher
from numpy.typing import NDArray

from trainlib import UserError

from . import chat
from .blocks import blocks_of
from .cache import cached
from .conversations import conversation_in
from .corpus import Corpus, read_corpus
from .loss import PADDING, Sample
from .pretrained import load_tokenizer

log = logging.getLogger("trainlib")

_BUFFER = 2**18  # The tokens that are gathered before they are written to the cache.
_FEATURES = datasets.Features(
    tokens=datasets.List(datasets.Value("int32")), size=datasets.Value("int32")
)


@dataclass
class Blocks:
    """Each sample is up to `length` + 1 token ids: the inputs, and shifted by one, the targets.

    That of a conversation is a `Sample`, which also says which of them are the assistant's.
    """

    rows: datasets.Dataset
    tokenizer: str | None
    length: int
    content_hash: str | None = None  # Of the file, so that an edited one makes another run.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> list[int] | Sample:
        row = self.rows[index]
        if "is_target" not in row:
            return list(row["tokens"])
        pairs = zip(row["tokens"], row["is_target"], strict=True)
        labels = [token if is_target else PADDING for token, is_target in pairs]
        return {"tokens": row["tokens"], "labels": labels}

    @property
    def sample_lengths(self) -> NDArray[np.int64]:
        """Each sample's number of tokens."""
        sizes = self.rows.select_columns("size").with_format("numpy")[:]["size"]
        return np.asarray(sizes, np.int64)


def build_data(
    path: str | None = None,  # A file of text, JSON, JSON Lines, CSV or TSV. Default: made-up sums.
    val_path: str | None = None,  # Default: the end of `path` is held out.
    holdout: float = 0.05,  # As a share of the lines or rows.
    tokenizer: str | None = None,  # Usually the model's name. Default: bytes.
    column: str = "text",  # The key or column of each row's text, or of its messages.
    length: int = 128,  # The most tokens that the model sees at once.
    pack: bool = True,  # Fill blocks with running text. Conversations are never packed.
) -> dict[str, Blocks]:
    if length < 2 or not 0 < holdout < 1:
        raise UserError("data.length must be at least 2, and data.holdout between 0 and 1.")
    corpus = read_corpus(path, column) if path else made_up_sums(as_chat=column == "messages")
    train, val = (corpus, read_corpus(val_path, column)) if val_path else corpus.hold_out(holdout)

    data, encoder = {}, load_tokenizer(tokenizer)
    encoder_hash = Hasher.hash(encoder)  # Now, since using a tokenizer changes its state.
    for split, part in {"train": train, "val": val}.items():
        if part.is_chat:
            generate, features = partial(chat.chat_rows, part, encoder), chat.FEATURES
        else:
            generate, features = partial(_text_rows, part, split, encoder, length, pack), _FEATURES
        if part.content_hash is None:
            rows = datasets.Dataset.from_list(list(generate()), features)
        else:
            key = *part.key, encoder_hash, length, pack
            rows = cached(generate, features, key=key, rows_in_memory=1 + _BUFFER // length)
        if part.is_chat:
            rows = chat.usable_rows(rows, part.name, split, length)
        data[split] = Blocks(rows, tokenizer, length, part.content_hash)
    counts = ", ".join(f"{len(blocks):,} {split}" for split, blocks in data.items())
    log.info(f"{'chats' if train.is_chat else 'blocks':<11}{counts}; up to {length} tokens each")
    return data


def made_up_sums(*, as_chat: bool) -> Corpus:
    terms = [divmod(number, 70) for number in random.sample(range(70 * 70), 70 * 70)]
    pieces = []
    for row, (a, b) in enumerate(terms[:1000] if as_chat else terms):
        if as_chat:
            pair = {"prompt": f"{a} plus {b}?", "completion": f"{a + b}"}
            place = f"row {row + 1}"
            text = json.dumps(conversation_in(pair, "messages", place))
            pieces.append({"row": row, "text": text, "chat_place": place})
        else:
            pieces.append({"row": row, "text": f"{a} plus {b} is {a + b}.\n"})
    return Corpus(datasets.Dataset.from_list(pieces), "the made-up sums", is_plain_text=not as_chat)


def _text_rows(
    corpus: Corpus, split: str, tokenizer: Any, length: int, pack: bool
) -> Iterator[dict[str, Any]]:
    is_empty = True
    for block in blocks_of(corpus, tokenizer, length, pack):
        is_empty = False
        yield {"tokens": block, "size": len(block)}
    if is_empty:
        raise UserError(f"{corpus.name} has too little text for the '{split}' split.")
