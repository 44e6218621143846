"""Collect what `predict` returns on the host, without waiting for the GPU at each batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainlib.data.nested import is_column, map_nest
from trainlib.errors import UserError
from trainlib.loop.losses import as_dict
from trainlib.loop.outputs import Columns
from trainlib.transfers import wait_for_copies

_MOST_PINNED_BYTES = 2**28  # A copy that does not wait lands in pinned memory, which is scarce.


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
