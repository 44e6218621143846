"""Turn conversations into samples in which only the assistant's tokens are targets."""

import logging
from collections.abc import Iterator
from itertools import chain
from typing import Any

import datasets
import numpy as np

from trainlib import UserError

from .corpus import Corpus
from .template import Template, Transcript
from .tokens import encode_documents

log = logging.getLogger("trainlib")

# A row with no answer is kept too, with the size 0, so that each launch can report it.
FEATURES = datasets.Features(
    tokens=datasets.List(datasets.Value("int32")),
    size=datasets.Value("int32"),
    is_target=datasets.List(datasets.Value("bool")),
    place=datasets.Value("string"),
)


def chat_rows(corpus: Corpus, tokenizer: Any) -> Iterator[dict[str, Any]]:
    """A conversation is never packed, split or cut, since an answer would lose its prompt."""
    template = Template(tokenizer)
    for place, conversation in corpus.conversations():
        try:
            transcripts = list(template.transcripts(conversation))
        except UserError as error:
            raise UserError(f"{corpus.name}, {place}: {error}") from None
        if not transcripts:
            yield {"tokens": [], "size": 0, "is_target": [], "place": place}
        for transcript in transcripts:
            yield _row(transcript, tokenizer, template.start) | {"place": place}


def _row(transcript: Transcript, tokenizer: Any, start: list[int]) -> dict[str, Any]:
    def encode_up_to(end: int) -> list[int]:
        parts = encode_documents(tokenizer, [(0, [transcript.text[:end]])])
        return list(chain(start, *(tokens for _, tokens in parts)))

    def tokens_before(end: int) -> int:
        """A token that reaches from a prompt into its answer counts as the answer's."""
        before = encode_up_to(end)
        while before != tokens[: len(before)]:
            before.pop()
        return len(before)

    tokens = encode_up_to(len(transcript.text))
    is_target = np.zeros(len(tokens), bool)
    for begin, end in transcript.answers:  # Nothing predicts the first token.
        is_target[max(1, tokens_before(begin)) : tokens_before(end)] = True
    size = len(np.trim_zeros(is_target, "b"))  # What follows the last target would teach nothing.
    return {"tokens": tokens[:size], "size": size, "is_target": is_target[:size].tolist()}


def usable_rows(rows: datasets.Dataset, name: str, split: str, length: int) -> datasets.Dataset:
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
