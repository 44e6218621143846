"""How many samples a collated batch holds."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import trainlib as tl

ROWS = [torch.ones(length) for length in (2, 3, 1, 2)]
WITH_NONE = [ROWS[0], None, None, ROWS[1]]


def kept(rows):
    return [row for row in rows if row is not None and len(row) > 1]


def with_lengths(rows):
    return pad_sequence(kept(rows)), torch.tensor([len(row) for row in kept(rows)])


CASES = {
    "packed": (ROWS, lambda rows: torch.cat(rows).unfold(0, 3, 3), 4),
    "flat": (ROWS, lambda rows: {"ids": torch.cat(rows)[None]}, 4),
    "time first": (ROWS, pad_sequence, 4),
    "graph": (ROWS, lambda rows: {"nodes": torch.cat(rows), "edges": torch.ones(2, 9)}, 4),
    "refilled": (WITH_NONE, lambda rows: pad_sequence(2 * kept(rows), True), 4),
    "short ones left out": (ROWS, lambda rows: pad_sequence(kept(rows), True), 3),
    "short ones left out, time first": (ROWS, with_lengths, 3),
    "None left out, as a list": (WITH_NONE, kept, 2),
    "None left out, flat": (WITH_NONE, lambda rows: torch.cat(kept(rows))[None], 2),
    "all left out, with an error": ([None] * 4, lambda rows: default_collate(kept(rows)), 0),
    "all left out, as None": (ROWS, lambda rows: None, 0),
    "all left out, as no rows": (ROWS, lambda rows: {"x": torch.ones(0, 4)}, 0),
}


@pytest.mark.parametrize(("rows", "collate", "expected"), CASES.values(), ids=CASES)
def test_a_batch_counts_the_samples_that_it_holds(accelerator, rows, collate, expected):
    (batch,) = tl.build_loader(rows, accelerator, batch_size=4, collate_fn=collate)
    assert batch.samples == batch.micro_batches[0].samples == expected
