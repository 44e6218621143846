"""Collate a micro-batch, and count its samples: a collate function may leave some out.

A "column" is a leaf of a batch that can have one row per sample: a tensor, an array, or a list of
strings.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from trainlib.data.batches import NoData
from trainlib.data.nested import is_column, leaves


def collate_and_count(
    collate: Callable[[Any], Any], samples: list[Any], requested: int
) -> tuple[Any, int]:
    """Return the collated batch, and the number of samples in it.

    A collate function does not say how many samples it kept, so that is inferred from the lengths
    of the batch's columns. `requested` is the number of samples that the dataset was asked for. A
    dataset may give None for a sample that it cannot read.
    """
    try:
        batch = collate(samples)
    except Exception:
        if any(sample is not None for sample in samples):
            raise
        return NoData, 0  # No sample could be read, so there was nothing to collate.

    # A fast path for the usual batch, since walking through all its leaves slows a small model.
    first = batch
    if type(first) is dict:
        first = next(iter(first.values()), None)
    if type(first) in (list, tuple) and first:
        first = first[0]
    if isinstance(first, Tensor) and first.ndim and first.size(0) == requested:
        return batch, requested

    lengths = _column_lengths(batch)
    if lengths is None:  # The batch is empty.
        return batch, 0
    if requested in lengths:  # One column of full length is taken to mean that all were kept.
        return batch, requested
    # If the columns do not tell, assume that only the unreadable samples were left out.
    unreadable = sum(sample is None for sample in samples)
    return batch, _count_kept_samples(collate, samples, lengths) or requested - unreadable


def _count_kept_samples(
    collate: Callable[[Any], Any], samples: list[Any], lengths: list[int]
) -> int:
    """Return how many samples `collate` keeps, or 0 if the batch's column `lengths` do not tell.

    A short column alone proves nothing: a batch may be packed or flat, or have time as its first
    axis. So each sample is collated alone, and counts as kept if the result is not empty. That
    count is trusted only if some column has one row for each kept sample alone, and as many rows in
    the whole batch as samples were kept.
    """
    # The positions of the columns that may still turn out to have one row per kept sample.
    candidates = [column for column, length in enumerate(lengths) if length <= len(samples)]
    kept = 0
    for sample in samples:
        if not candidates:
            break
        try:
            lengths_alone = _column_lengths(collate([sample]))
        except Exception:  # The sample was left out, and torch's collate fails on an empty list.
            continue
        if lengths_alone is not None:
            kept += 1
            candidates = [
                column
                for column, length in enumerate(lengths_alone)
                if length == 1 and column in candidates and kept <= lengths[column]
            ]
    return kept if any(lengths[column] == kept for column in candidates) else 0


def _column_lengths(batch: Any) -> list[int] | None:
    """Return the lengths of a batch's columns, or None if the batch is empty.

    It is empty if each of its leaves is None or a column of length 0.
    """
    values = [leaf for leaf in leaves(batch) if leaf is not None]
    lengths = [len(value) for value in values if is_column(value)]
    # Any value that is no column, or a column with rows, makes these two counts differ.
    return None if lengths.count(0) == len(values) else lengths
