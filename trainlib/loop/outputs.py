"""Per-sample values of micro-batches, joined in the order of the samples on every process."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainlib.checkpoint.encoding import as_bytes
from trainlib.data.nested import is_column
from trainlib.distributed.collectives import gather
from trainlib.distributed.processes import world_size

Columns = dict[Any, Any]  # For each name, a tensor or a list with one entry for each sample.


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def per_sample(values: Mapping[Any, Any], samples: int) -> Columns:
    """Those of the values that have an entry for each sample, detached."""
    return {
        name: value.detach() if isinstance(value, Tensor) else value
        for name, value in values.items()
        if is_column(value) and len(value) == samples
    }


def gather_parts(own: dict[int, Columns], device: torch.device) -> dict[int, Columns]:
    """All processes' parts, in the order of their micro-batches' numbers.

    The tensors stay on the device, and travel in one message.
    """
    if world_size() == 1:
        return dict(sorted(own.items()))
    tensors = [value for part in own.values() for value in part.values() if torch.is_tensor(value)]
    pieces = [as_bytes(tensor.detach().to(device)) for tensor in tensors]
    outline = {number: {k: _outline(v) for k, v in part.items()} for number, part in own.items()}
    outlines, sizes = zip(*gather((outline, sum(map(len, pieces)))), strict=True)
    padding = torch.zeros(max(sizes) + 1 - sum(map(len, pieces)), dtype=torch.uint8, device=device)
    message = torch.cat([*pieces, padding])
    messages = [torch.empty_like(message) for _ in outlines]
    dist.all_gather(messages, message)

    parts: dict[int, Columns] = {}
    for outline, rest in zip(outlines, messages, strict=True):
        for number, part in outline.items():
            for name, value in part.items():
                if isinstance(value, _Layout):
                    size = math.prod(value.shape) * value.dtype.itemsize
                    part[name] = rest[:size].clone().view(value.dtype).reshape(value.shape)
                    rest = rest[size:]
            parts[number] = part
    return dict(sorted(parts.items()))


def _outline(value: Any) -> Any:
    return _Layout(tuple(value.shape), value.dtype) if torch.is_tensor(value) else value


def join(parts: list[Columns]) -> Columns:
    """The names that all parts have. Tensors whose shapes differ are listed by sample."""
    joined: Columns = {}
    for name in parts[0] if parts else ():
        if all(name in part for part in parts):
            columns = [part[name] for part in parts]
            shapes = {c.shape[1:] if isinstance(c, Tensor) else None for c in columns}
            are_alike = len(shapes) == 1 and None not in shapes
            joined[name] = torch.cat(columns) if are_alike else [e for c in columns for e in c]
    return joined
