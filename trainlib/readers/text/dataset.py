"""From corpora to datasets of tokens."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

import datasets
import numpy as np
import pyarrow.compute
from datasets.fingerprint import Hasher
from numpy.typing import NDArray

from trainlib.errors import UserError
from trainlib.readers.text.blocks import blocks_of
from trainlib.readers.text.chat_template import Template
from trainlib.readers.text.corpus import Corpus, cached
from trainlib.readers.text.tokenizer import load_tokenizer

log = logging.getLogger("trainlib")

PADDING = -100  # As a target. cross_entropy leaves it out.
_BUFFER = 2**18  # The tokens that are gathered before they are written to the cache.
_FEATURES = datasets.Features(
    tokens=datasets.List(datasets.Value("int32")),
    size=datasets.Value("int32"),
    is_target=datasets.List(datasets.Value("bool")),  # Only a conversation has the last three.
    ends=datasets.List(datasets.Value("int32")),
    place=datasets.Value("string"),
)


def tokenize_splits(
    corpora: dict[str, Corpus], tokenizer: str | None, length: int, pack: bool
) -> dict[str, "Blocks"]:
    """The other arguments are the settings of docs/language.md. Files' tokens are cached."""
    data, encoder = {}, load_tokenizer(tokenizer)
    encoder_hash = Hasher.hash(encoder)  # Now, since using a tokenizer changes its state.
    for split, corpus in corpora.items():
        generate = partial(_rows, corpus, split, encoder, length, pack)
        if corpus.content_hash is None:
            rows = datasets.Dataset.from_list(list(generate()), _FEATURES)
        else:
            key = *corpus.key, encoder_hash, length, pack
            rows = cached(generate, _FEATURES, key, rows_in_memory=1 + _BUFFER // length)
        if corpus.is_chat:
            rows = _usable_chats(rows, corpus.name, split, length)
        data[split] = Blocks(rows, tokenizer, length, corpus.content_hash)
    counts = ", ".join(f"{len(blocks):,} {split}" for split, blocks in data.items())
    log.info(f"{'samples':<11}{counts}; up to {length} tokens each")
    return data


class Sample(TypedDict):
    tokens: list[int]
    labels: list[int]  # The tokens again, with PADDING for those that are not to be predicted.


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
        if row["is_target"] is None:
            return list(row["tokens"])
        pairs = zip(row["tokens"], row["is_target"], strict=True)
        labels = [token if is_target else PADDING for token, is_target in pairs]
        return {"tokens": row["tokens"], "labels": labels}

    @property
    def sample_lengths(self) -> NDArray[np.int64]:
        """Each sample's number of tokens."""
        sizes = self.rows.select_columns("size").with_format("numpy")[:]["size"]
        return np.asarray(sizes, np.int64)

    @property
    def largest_token(self) -> int:
        return int(pyarrow.compute.max(self._joined("tokens")).as_py())

    @property
    def end_tokens(self) -> list[int]:
        """Those with which the answers end. A call of a tool may have another than a text."""
        return sorted(self._joined("ends").unique().to_pylist())

    def _joined(self, column: str) -> Any:
        return pyarrow.compute.list_flatten(self.rows.data.column(column))


def _rows(
    corpus: Corpus, split: str, tokenizer: Any, length: int, pack: bool
) -> Iterator[dict[str, Any]]:
    if corpus.is_chat:
        yield from _chat_rows(corpus, Template(tokenizer))
        return
    block = None
    for block in blocks_of(corpus, tokenizer, length, pack):
        yield dict.fromkeys(_FEATURES) | {"tokens": block, "size": len(block)}
    if block is None:
        raise UserError(f"{corpus.name} has too little text for the '{split}' split.")


def _chat_rows(corpus: Corpus, template: Template) -> Iterator[dict[str, Any]]:
    """A conversation is never packed, split or cut, since an answer would lose its prompt."""
    for place, conversation in corpus.conversations():
        try:
            samples = list(template.samples(conversation))
        except UserError as error:
            raise UserError(f"{corpus.name}, {place}: {error}") from None
        # One with no answer is kept too, with the size 0, so that each launch can report it.
        for sample in samples or [{"tokens": [], "is_target": [], "ends": []}]:
            yield sample | {"size": len(sample["tokens"]), "place": place}


def _usable_chats(rows: datasets.Dataset, name: str, split: str, length: int) -> datasets.Dataset:
    """Those with a target. It stops if one has more than `length` inputs."""
    sizes = rows.with_format("numpy")["size"][:]
    if too_long := int((sizes > length + 1).sum()):
        raise UserError(
            f"{too_long:,} of {len(rows):,} samples in '{split}' are longer than data.length. The "
            f"longest is in {name}, {rows[int(sizes.argmax())]['place']}. Set data.length to "
            f"{sizes.max() - 1}, or shorten those conversations."
        )
    if sizes.all():
        return rows
    first = rows[int(sizes.argmin())]["place"]
    report = (
        f"{(sizes == 0).sum():,} of {len(rows):,} samples in '{split}' are left out, since they "
        f"have no answer with the role 'assistant'. The first is in {name}, {first}."
    )
    if not sizes.any():
        raise UserError(report)
    log.info(report)
    return rows.select(np.flatnonzero(sizes))
