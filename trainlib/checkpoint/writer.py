"""Writes files on another thread, so that training only waits for a copy in memory."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from trainlib.checkpoint.sharing import FROZEN

SMALL = 4 * 2**20  # Bytes. Less is written at once: that costs little, and a kill loses less.


class Writer:
    """Runs jobs in their order, with at most one of each kind in flight.

    A job's failure is raised by the next call of any method.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoint-writer")
        self._jobs: dict[str, Future[None]] = {}
        self._buffers: dict[tuple[str, str], Tensor] = {}

    def copy(self, name: str, key: str, tensor: Tensor) -> Tensor:
        """Into a buffer that is reused, since new memory takes longer to touch than to fill.

        The copy of a GPU's tensor is only begun: see `wait_for_copies`.
        """
        if name == FROZEN:  # Those are seldom written twice.
            return tensor.to("cpu", copy=True).contiguous()
        if tensor.is_cuda:  # It lands in pinned memory, which torch itself keeps for reuse.
            return tensor.contiguous().to("cpu", non_blocking=True)
        buffer = self._buffers.get((name, key))
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            buffer = self._buffers[name, key] = _new_buffer(tensor)
        return buffer.copy_(tensor)

    def submit(self, kind: str, job: Callable[[], None], size: int) -> None:
        self.wait(kind)
        self._jobs[kind] = self._thread.submit(job)
        if size < SMALL:
            self.wait(kind)

    def wait(self, kind: str | None = None) -> None:
        """For the job of that kind, or for all."""
        for each, job in list(self._jobs.items()):
            if kind in (None, each) or job.done():
                self._jobs.pop(each).result()

    def check(self) -> None:
        self.wait("")

    def close(self) -> None:
        self._thread.shutdown()


def _new_buffer(like: Tensor) -> Tensor:
    if like.nbytes < SMALL:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    # NumPy asks Linux for huge pages and torch does not, so it faults once for each 2 MB, not 4 kB.
    return torch.from_numpy(np.empty(like.nbytes, np.uint8)).view(like.dtype).view(like.shape)
