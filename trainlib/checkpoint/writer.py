"""Write files on a background thread, so that training only waits for a copy in memory."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainlib.checkpoint.sharing import FROZEN
from trainlib.distributed.unwrapping import address
from trainlib.transfers import wait_for_copies

# Bytes. Training waits for a job that writes less: that costs little, and a kill loses less.
SMALL = 4 * 2**20


class Writer:
    """Runs write jobs in order on one thread. At most one job of each kind is pending.

    The error of a failed job is raised by the next call of `submit`, `wait` or `check`.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoint-writer")
        self._jobs: dict[str, Future[None]] = {}
        self._buffers: dict[tuple[str, str], Tensor] = {}

    def copy(self, name: str, key: str, tensor: Tensor) -> Tensor:
        """Return a contiguous CPU copy of the tensor `key` of the state `name`, for `Snapshot`.

        The next copy of that tensor reuses the memory, since touching new memory is slower than
        copying. So wait for the job that writes this copy before you make the next. The copy of a
        GPU tensor is asynchronous: call `wait_for_copies` before you read it.
        """
        if name == FROZEN:  # These are seldom written twice, so a buffer would waste memory.
            return tensor.to("cpu", copy=True).contiguous()
        if tensor.is_cuda:  # It lands in pinned memory, which torch itself keeps for reuse.
            return tensor.contiguous().to("cpu", non_blocking=True)
        buffer = self._buffers.get((name, key))
        if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
            buffer = self._buffers[name, key] = _new_buffer(tensor)
        return buffer.copy_(tensor)

    def submit(self, kind: str, job: Callable[[], None], size: int) -> None:
        """Start a job that writes `size` bytes, once the previous job of its kind is done."""
        self.wait(kind)
        self._jobs[kind] = self._thread.submit(job)
        if size < SMALL:
            self.wait(kind)

    def wait(self, kind: str | None = None) -> None:
        """Wait for the job of this kind, or for all jobs. Raise the error of any failed job."""
        for job_kind, job in list(self._jobs.items()):
            if kind in (None, job_kind) or job.done():
                self._jobs.pop(job_kind).result()

    def is_busy(self) -> bool:
        return not all(job.done() for job in self._jobs.values())

    def check(self) -> None:
        """Raise the error of a job that has failed, without waiting for any."""
        self.wait(kind="")  # No job has this kind.

    def close(self) -> None:
        """Let the pending jobs finish, and stop the thread."""
        self._thread.shutdown()


def host_copy(state: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a state dict to the CPU. Tied weights stay tied, so they take their space once."""
    copies: dict[tuple[object, ...], Tensor] = {}

    def copy(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return deepcopy(value)
        if address(value) is None:  # It is sparse or empty.
            return value.to("cpu", copy=True)
        view = address(value), value.shape, value.stride(), value.dtype
        if view not in copies:
            copies[view] = value.to("cpu", copy=True, non_blocking=value.is_cuda)
        return copies[view]

    copied = {key: copy(value) for key, value in state.items()}
    wait_for_copies(value for value in state.values() if isinstance(value, Tensor))
    return copied


def _new_buffer(like: Tensor) -> Tensor:
    """Return an uninitialized CPU tensor with the shape and dtype of `like`."""
    if like.nbytes < SMALL:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    # NumPy asks Linux for huge pages and torch does not: one page fault for each 2 MB, not 4 kB.
    memory = np.empty(like.nbytes, np.uint8)
    return torch.from_numpy(memory).view(like.dtype).view(like.shape)
