"""From corpora to datasets of tokens."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

import datasets
import numpy as np
import pyarrow.compute
from datasets.fingerprint import Hasher
from numpy.typing import NDArray

from trainlib.errors import UserError
from trainlib.readers.text.blocks import blocks_of
from trainlib.readers.text.cache import Row, cached
from trainlib.readers.text.chat_template import PADDING as PADDING
from trainlib.readers.text.chat_template import Template
from trainlib.readers.text.conversations import SAID, text_keys
from trainlib.readers.text.corpus import Corpus
from trainlib.readers.text.tokenizer import load_tokenizer

log = logging.getLogger("trainlib")

# Only a conversation has the last two.
_SAMPLES = pyarrow.schema(
    dict.fromkeys(("tokens", "labels", "ends"), pyarrow.list_(pyarrow.int32()))
)
_WARNINGS = pyarrow.schema({"text": "string"})


def tokenize_splits(
    corpora: dict[str, Corpus], tokenizer: str | None, length: int, pack: bool
) -> dict[str, "Blocks"]:
    """Tokenize each corpus, with the settings of docs/language.md. Files' tokens are cached."""
    data = {}
    encoder = load_tokenizer(tokenizer)
    encoder_hash = Hasher.hash(encoder)  # Now, since using a tokenizer changes its state.
    for split, corpus in corpora.items():
        key = *corpus.key, encoder_hash
        for row in cached(_warnings(corpus, encoder), _WARNINGS, (*key, corpus.name)):
            log.warning(f"In '{split}', {row['text']}")
        if corpus.is_chat:
            samples = _chat_samples(corpus, encoder, length)
        else:
            samples = ({"tokens": block} for block in blocks_of(corpus, encoder, length, pack))
        rows = cached(samples, _SAMPLES, (*key, length, pack))
        if not rows:
            lack = "no answer with the role 'assistant'" if corpus.is_chat else "too little text"
            raise UserError(f"{corpus.name} has {lack} for the '{split}' split.")
        data[split] = Blocks(rows, tokenizer, length, content_hash=key[0])
    counts = ", ".join(f"{len(blocks):,} {split}" for split, blocks in data.items())
    log.info(f"samples    {counts}; up to {length} tokens each")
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
        tokens: list[int] = row["tokens"]
        return {"tokens": tokens, "labels": row["labels"]} if row["labels"] else tokens

    @property
    def sample_lengths(self) -> NDArray[np.int64]:
        """Each sample's number of tokens."""
        return np.array(pyarrow.compute.list_value_length(self.rows.data["tokens"]), np.int64)

    @property
    def largest_token(self) -> int:
        return int(pyarrow.compute.max(self._joined("tokens")).as_py())

    @property
    def end_tokens(self) -> list[int]:
        """Those with which the answers end. A call of a tool may have another than a text."""
        return sorted(self._joined("ends").unique().to_pylist())

    def _joined(self, column: str) -> Any:
        return pyarrow.compute.list_flatten(self.rows.data[column])


def _chat_samples(corpus: Corpus, tokenizer: Any, length: int) -> Iterator[Row]:
    """A conversation is never packed, split or cut, since an answer would lose its prompt."""
    template = Template(tokenizer)
    too_long = []
    for place, text in corpus.texts_with("place"):
        try:
            for sample in template.samples(json.loads(text), length):
                size = sample.get("size") or len(sample["tokens"])
                if size > length + 1:
                    too_long.append((size, place))
                else:
                    yield sample
        except UserError as error:
            raise UserError(f"{corpus.name}, {place}: {error}") from None
    if too_long:
        size, place = max(too_long)
        raise UserError(
            f"data.length is too short for {len(too_long)} of the samples. The longest is in "
            f"{corpus.name}, {place}. Set data.length to {size - 1}, or shorten the conversations."
        )


def _warnings(corpus: Corpus, tokenizer: Any) -> Iterator[Row]:
    """Count the rows that are not learnt as they stand, and give the first of each kind."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    special += tokenizer.all_special_tokens  # A slow tokenizer does not mark them.
    find_special = re.compile("|".join(map(re.escape, special)) or "(?!)").search
    # A message's other keys go to the chat template, which can use only those that it names.
    known = {"role", *SAID, *re.findall(r"\w+", str(tokenizer.chat_template))}
    counts: Counter[str] = Counter()
    first: dict[str, str] = {}
    for place, unused, is_chat, text in corpus.texts_with("place", "unused", "is_chat"):
        findings = []
        if is_chat:
            conversation = json.loads(text)
            for message in conversation["messages"]:
                unused += text_keys(message) - known
            if conversation["has_empty_answer"]:
                findings.append("have an empty answer, which is left out")
            elif not conversation["answers"]:
                findings.append("are left out, since they have no answer with the role 'assistant'")
        if unused:
            findings.append(f"have text that is not used, under the keys {sorted(set(unused))}")
        if token := find_special(text):
            findings.append(f"hold the text {token[0]}, which becomes that special token")
        for finding in findings:
            counts[finding] += 1
            first.setdefault(finding, place)
    for finding, place in first.items():
        yield {
            "text": f"{counts[finding]} of the rows {finding}. The first is {corpus.name}, {place}."
        }
