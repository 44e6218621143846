"""Collate a micro-batch, and count its samples: a collate function may leave some out."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from trainlib.data.batches import NoData
from trainlib.data.nested import is_column, leaves


def collate_and_count(
    collate: Callable[[Any], Any], samples: list[Any], asked: int
) -> tuple[Any, int]:
    """The batch, and how many it holds of the samples that the dataset was asked for."""
    try:
        batch = collate(samples)
    except Exception:
        if any(sample is not None for sample in samples):
            raise
        return NoData, 0
    first = next(iter(batch.values()), None) if type(batch) is dict else batch
    first = first[0] if type(first) in (list, tuple) and first else first
    if isinstance(first, Tensor) and first.ndim and first.size(0) == asked:
        return batch, asked  # The usual case, which small models feel.
    if (rows := _rows(batch)) is None:
        return batch, 0
    if asked in rows:
        return batch, asked
    unreadable = sum(sample is None for sample in samples)
    return batch, _rows_of_samples(collate, samples, rows) or asked - unreadable


def _rows_of_samples(collate: Callable[[Any], Any], samples: list[Any], rows: list[int]) -> int:
    """The length of a column to which each sample adds one row or none, or else 0.

    Few rows alone prove nothing: a batch may be packed or flat, or have time as its first axis.
    """
    places, kept = [place for place, size in enumerate(rows) if size <= len(samples)], 0
    for sample in samples:
        if not places:
            break
        try:
            alone = _rows(collate([sample]))
        except Exception:  # As torch's own does, when nothing is left.
            continue
        if alone is not None:
            kept += 1
            places = [p for p in places if alone[p : p + 1] == [1] and kept <= rows[p]]
    return kept if any(rows[place] == kept for place in places) else 0


def _rows(batch: Any) -> list[int] | None:
    """The lengths of its columns, or None if it holds nothing."""
    held = [leaf for leaf in leaves(batch) if leaf is not None]
    rows = [len(leaf) for leaf in held if is_column(leaf)]
    return None if rows.count(0) == len(held) else rows
