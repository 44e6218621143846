"""Collect what `predict` returns on the host, without waiting for the GPU at each batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainlib.data.nested import is_column, map_nest
from trainlib.errors import UserError
from trainlib.loop.losses import as_dict, detached_copy
from trainlib.loop.outputs import Columns
from trainlib.transfers import wait_for_copies

_MAX_PINNED_BYTES = 2**28  # A non-blocking copy lands in pinned memory, which is scarce.


class Predictions:
    """This process's predictions, as named columns for each micro-batch.

    A column is a tensor, an array or a list. It can also be an object that holds tensors and has
    `len` and `tolist`. That becomes a list once its tensors have arrived on the host.
    """

    def __init__(self) -> None:
        self._arrived: list[tuple[int, Columns]] = []
        self._pending: list[tuple[int, Columns]] = []  # Their copies may not have finished.
        self._last_copied: dict[torch.device, Tensor] = {}  # From each GPU that is still copying.
        self._pinned_bytes = 0

    def add(self, number: int, returned: Any, samples: int) -> None:
        """Start to copy a micro-batch's outputs to the host."""
        columns = as_dict(returned, "output")
        for name, value in columns.items():
            if type(value) is Tensor and value.shape[:1] == (samples,):  # The usual case.
                columns[name] = self._to_host(value)
            else:
                columns[name] = map_nest(self._to_host, _as_column(name, value, samples))
        self._pending.append((number, columns))
        if not self._last_copied or self._pinned_bytes > _MAX_PINNED_BYTES:
            self._wait()

    def read(self) -> list[tuple[int, Columns]]:
        """Return each micro-batch's number and its columns, as tensors on the CPU and lists."""
        self._wait()
        return self._arrived

    def _to_host(self, value: Any) -> Any:
        """Return a copy on the CPU. One from a CUDA device is valid only after `_wait`."""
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
        """Wait for the pending copies, and move them out of pinned memory."""
        wait_for_copies(self._last_copied.values())
        for _, columns in self._pending:
            for name, column in columns.items():
                if self._last_copied:
                    column = map_nest(detached_copy, column)
                columns[name] = column if isinstance(column, Tensor | list) else column.tolist()
        self._arrived += self._pending
        self._pending = []
        self._last_copied = {}
        self._pinned_bytes = 0


def _as_column(name: object, value: Any, samples: int) -> Any:
    """Return an output as a tensor, a list or an object with `tolist`, and check its length."""
    if isinstance(value, np.ndarray):
        is_numeric = value.dtype.kind in "biufc"
        value = torch.from_numpy(value.copy()) if is_numeric else value.tolist()
    is_custom = (
        hasattr(value, "tolist") and hasattr(value, "__len__") and not hasattr(value, "ndim")
    )
    if not (is_column(value) or is_custom) or len(value) != samples:
        raise UserError(
            f"predict's '{name}' must have an entry for each of {samples} samples. If the collate "
            "function leaves some out, have the dataset return None for them."
        )
    return value if isinstance(value, Tensor) or is_custom else list(value)
