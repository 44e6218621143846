"""Turn conversations into samples in which only the assistant's tokens are targets."""

import logging
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import datasets
import numpy as np

from trainlib import UserError

from .corpus import Corpus
from .template import Template, Transcript
from .tokens import encode_documents

log = logging.getLogger("trainlib")

# A row that gives no sample is kept too, with its fault, so that each launch can report it.
FEATURES = datasets.Features(
    tokens=datasets.List(datasets.Value("int32")),
    size=datasets.Value("int32"),
    is_target=datasets.List(datasets.Value("bool")),
    place=datasets.Value("string"),
    fault=datasets.Value("int8"),
)
_SOUND, _CUT, _NO_ROOM, _NO_ANSWER = range(4)
_FAULTS = {
    _CUT: "lose their end, since they are longer than data.length",
    _NO_ROOM: "are left out, since their prompt alone fills data.length",
    _NO_ANSWER: "are left out, since they have no answer with the role 'assistant'",
}


def chat_rows(corpus: Corpus, tokenizer: Any, length: int) -> Iterator[dict[str, Any]]:
    """A conversation is never packed or split, since an answer would lose its prompt."""
    template = Template(tokenizer)
    for place, conversation in corpus.conversations():
        try:
            transcripts = list(template.transcripts(conversation))
        except UserError as error:
            raise UserError(f"{corpus.name}, {place}: {error}") from None
        if not transcripts:
            yield {"tokens": [], "size": 0, "is_target": [], "place": place, "fault": _NO_ANSWER}
        for transcript in transcripts:
            yield _row(transcript, tokenizer, template.start, length) | {"place": place}


def _row(transcript: Transcript, tokenizer: Any, start: list[int], length: int) -> dict[str, Any]:
    def encode_up_to(end: int) -> list[int]:
        """One token more than a sample has shows that it was cut."""
        parts = encode_documents(tokenizer, [(0, [transcript.text[:end]])])
        return list(islice(chain(start, chain.from_iterable(t for _, t in parts)), length + 2))

    def tokens_before(end: int) -> int:
        """A token that reaches from a prompt into its answer counts as the answer's."""
        before = encode_up_to(end)
        while before != tokens[: len(before)]:
            before.pop()
        return len(before)

    tokens = encode_up_to(len(transcript.text))
    is_target = np.zeros(min(len(tokens), length + 1), bool)
    for begin, end in transcript.answers:
        if (first := tokens_before(begin)) > length:
            break
        is_target[max(1, first) : tokens_before(end)] = True  # Nothing predicts the first token.

    is_cut = len(tokens) > length + 1
    if not is_target.any():
        fault = _NO_ROOM if is_cut else _NO_ANSWER
        return {"tokens": [], "size": 0, "is_target": [], "fault": fault}
    size = int(is_target.nonzero()[0][-1]) + 1  # What follows the last target would teach nothing.
    return {
        "tokens": tokens[:size],
        "size": size,
        "is_target": is_target[:size].tolist(),
        "fault": _CUT if is_cut else _SOUND,
    }


def usable_rows(rows: datasets.Dataset, name: str, split: str) -> datasets.Dataset:
    """Those with a target. The others, and those that were cut, are reported."""
    faults = rows.with_format("numpy")["fault"][:]
    reports = []
    for fault, meaning in _FAULTS.items():
        if len(indices := np.flatnonzero(faults == fault)):
            reports.append(
                f"{len(indices):,} of {len(rows):,} samples in '{split}' {meaning}. "
                f"The first is in {name}, {rows[int(indices[0])]['place']}."
            )
    usable = np.flatnonzero(np.isin(faults, (_SOUND, _CUT)))
    if not len(usable):
        raise UserError(" ".join(reports))
    for report in reports:
        log.warning(report)
    return rows if len(usable) == len(rows) else rows.select(usable)
