"""Per-sample values of micro-batches, joined in the order of the samples on every process."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainlib.checkpoint.encoding import as_bytes
from trainlib.data.nested import is_column, map_nest
from trainlib.distributed.collectives import gather
from trainlib.distributed.launcher import world_size
from trainlib.errors import UserError
from trainlib.loop.losses import as_dict
from trainlib.transfers import wait_for_copies

Columns = dict[Any, Any]  # For each name, a tensor or a list with one entry for each sample.
_MOST_PINNED_BYTES = 2**28  # A copy that does not wait lands in pinned memory, which is scarce.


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


class Predictions:
    """One process's columns for each micro-batch.

    A column is a tensor, an array or a list. It can also be an object that holds tensors and has
    `len` and `tolist`. That is listed once its tensors have arrived on the host.
    """

    def __init__(self) -> None:
        self._arrived: list[tuple[int, Columns]] = []
        self._under_way: list[tuple[int, Columns]] = []
        self._last_copied: dict[torch.device, Tensor] = {}  # From each GPU that is still copying.
        self._pinned_bytes = 0

    def add(self, number: int, returned: Any, samples: int) -> None:
        columns = {
            name: map_nest(self._to_host, _as_column(name, value, samples))
            for name, value in as_dict(returned, "output").items()
        }
        self._under_way.append((number, columns))
        if not self._last_copied or self._pinned_bytes > _MOST_PINNED_BYTES:
            self._wait()

    def read(self) -> list[tuple[int, Columns]]:
        """Each micro-batch's number and its columns, as tensors on the CPU and lists."""
        self._wait()
        return self._arrived

    def _to_host(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value.to("cpu") if hasattr(value, "to") else value
        value = value.detach()
        if value.dtype == torch.bfloat16:  # NumPy has no bfloat16.
            value = value.float()
        if not value.is_cuda or value.layout != torch.strided:
            return value.to("cpu", copy=True)
        self._last_copied[value.device] = value
        self._pinned_bytes += value.nbytes
        return value.to("cpu", non_blocking=True)

    def _wait(self) -> None:
        wait_for_copies(self._last_copied.values())
        for number, columns in self._under_way:
            for name, column in columns.items():
                if self._last_copied:
                    column = map_nest(_unpinned, column)
                columns[name] = column if isinstance(column, Tensor | list) else column.tolist()
            self._arrived.append((number, columns))
        self._under_way, self._last_copied, self._pinned_bytes = [], {}, 0


def _as_column(name: Any, value: Any, samples: int) -> Any:
    if isinstance(value, np.ndarray):
        is_numeric = value.dtype.kind in "biufc"
        value = torch.from_numpy(value.copy()) if is_numeric else value.tolist()
    can_wait = hasattr(value, "tolist") and hasattr(value, "__len__") and not hasattr(value, "ndim")
    if not (is_column(value) or can_wait) or len(value) != samples:
        raise UserError(
            f"predict's '{name}' must have an entry for each of {samples} samples. If the collate "
            "function leaves some out, have the dataset return None for them."
        )
    return value if isinstance(value, Tensor) or can_wait else list(value)


def _unpinned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
