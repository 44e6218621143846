"""Read a micro-batch as whole columns, which is far faster than making rows and collating them.

Only the exact classes are read so, since a subclass may change its samples.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from trainlib.transfers import send

ReadBatch = Callable[[Tensor], Any]  # From a micro-batch's indices to its collated samples.


def tensor_reader(dataset: Any) -> ReadBatch | None:
    """Return a reader for a TensorDataset, a tensor, an array or a Subset of one, or else None."""
    with suppress(TypeError, ValueError):  # Not every array or list can become a tensor.
        if type(dataset) is np.ndarray:
            dataset = torch.from_numpy(dataset)
        if type(dataset) is Tensor:
            return lambda indices: dataset[indices].contiguous()
        if type(dataset) is TensorDataset and not any(t.is_nested for t in dataset.tensors):
            return partial(_select_rows, dataset)
        if type(dataset) is Subset:
            return _subset_reader(dataset)
    return None


def _select_rows(dataset: TensorDataset, indices: Tensor) -> list[Tensor]:
    """Return these rows of each tensor, which may be on a GPU."""
    return [
        tensor.index_select(0, indices if tensor.is_cpu else send(indices, tensor.device))
        for tensor in dataset.tensors
    ]


def _subset_reader(subset: Subset[Any]) -> ReadBatch | None:
    """Return a reader for a Subset as it is now, if its indices are plain row numbers."""
    read = tensor_reader(subset.dataset)
    # Others, such as a pandas Series, may not be indexed by position.
    if read and isinstance(subset.indices, list | tuple | range | np.ndarray | Tensor):
        numbers = np.asarray(subset.indices)
        if numbers.ndim == 1 and numbers.dtype.kind == "i" and numbers.min() >= 0:
            rows = torch.from_numpy(numbers.astype(np.int64))
            return lambda indices: read(rows.index_select(0, indices))
    return None


def is_arrow_dataset(dataset: object) -> bool:
    """Return whether this is a `datasets.Dataset` or a Subset of one, which a list can index."""
    if type(dataset) is Subset:
        return is_arrow_dataset(dataset.dataset)
    datasets = sys.modules.get("datasets")  # Slow to import.
    return datasets is not None and type(dataset) is datasets.Dataset


def as_rows(dataset: object, indices: list[int]) -> Sequence[int]:
    """Return consecutive indices as a range, which a `datasets.Dataset` reads in one piece."""
    span = range(indices[0], indices[-1] + 1)
    is_span = len(span) == len(indices) and list(span) == indices
    return span if is_span and type(dataset) is not Subset else indices


def collate_columns(columns: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """Return what torch would collate from the rows of these columns, and the number of rows."""
    rows = len(columns[next(iter(columns))])  # A transform may have left some out.
    batch = {}
    for name, column in columns.items():
        if type(column) is Tensor and len(column) == rows and column.is_contiguous():
            batch[name] = column.clone()  # A transform may give one tensor under two names.
        else:
            batch[name] = default_collate([column[row] for row in range(rows)])
    return batch, rows
