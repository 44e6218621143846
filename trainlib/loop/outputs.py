"""Per-sample values of micro-batches, joined in the order of the samples on every process."""

import math
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainlib.checkpoint.encoding import as_bytes
from trainlib.data.nested import is_column
from trainlib.distributed.collectives import gather
from trainlib.distributed.processes import world_size

Columns = dict[Any, Any]  # For each name, a tensor or a list with one entry for each sample.


class _TensorSpec(NamedTuple):
    """What a process needs to know to rebuild another's tensor from its bytes."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def per_sample(values: Mapping[Any, Any], samples: int) -> Columns:
    """Return the values that have one entry for each sample, with tensors detached."""
    return {
        name: value.detach() if isinstance(value, Tensor) else value
        for name, value in values.items()
        if is_column(value) and len(value) == samples
    }


def gather_parts(own: dict[int, Columns], device: torch.device) -> dict[int, Columns]:
    """Return the columns of all processes' micro-batches, sorted by the micro-batches' numbers.

    A "part" is the columns of one micro-batch. `own` has this process's, by `MicroBatch.number`.
    The tensors stay on the device, and travel in one message. All else is pickled.
    """
    if world_size() == 1:
        return dict(sorted(own.items()))

    # Take each tensor's bytes, and leave its shape and dtype in its place.
    own_parts = {number: dict(columns) for number, columns in own.items()}
    chunks = []
    for columns in own_parts.values():
        for name, value in columns.items():
            if isinstance(value, Tensor):
                chunks.append(as_bytes(value.detach().to(device)))
                columns[name] = _TensorSpec(value.shape, value.dtype)
    own_size = sum(map(len, chunks))
    parts_by_rank, sizes = zip(*gather((own_parts, own_size)), strict=True)

    # `all_gather` needs messages of one size. The extra byte keeps them from being empty.
    padding = torch.zeros(max(sizes) + 1 - own_size, dtype=torch.uint8, device=device)
    message = torch.cat([*chunks, padding])
    messages = [torch.empty_like(message) for _ in sizes]
    dist.all_gather(messages, message)

    # Rebuild the tensors, in the order in which their bytes were taken.
    all_parts: dict[int, Columns] = {}
    for parts, unread in zip(parts_by_rank, messages, strict=True):
        for columns in parts.values():
            for name, value in columns.items():
                if isinstance(value, _TensorSpec):
                    size = math.prod(value.shape) * value.dtype.itemsize
                    columns[name] = unread[:size].clone().view(value.dtype).reshape(value.shape)
                    unread = unread[size:]
        all_parts |= parts
    return dict(sorted(all_parts.items()))


def join(parts: list[Columns]) -> Columns:
    """Concatenate the columns that all parts have.

    Tensors whose samples have one shape become one tensor. Anything else becomes a list of samples.
    """
    if not parts:
        return {}
    joined: Columns = {}
    for name in parts[0]:
        if all(name in part for part in parts):
            columns = [part[name] for part in parts]
            shapes = {c.shape[1:] if isinstance(c, Tensor) else None for c in columns}
            if len(shapes) == 1 and None not in shapes:
                joined[name] = torch.cat(columns)
            else:
                joined[name] = list(chain(*columns))
    return joined
