"""How the processes agree on small facts. With one process, none of this costs anything."""

import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from trainlib.distributed.processes import is_main, world_size
from trainlib.errors import RunError, UserError
from trainlib.internals.modules import ignored_by_ddp

T = TypeVar("T")

_BUCKET_BYTES = 25 * 2**20  # As DDP's.
_host_group: Any = None  # Like torch's default group, there is one for the life of the process.


def host_group(timeout: timedelta | None = None) -> Any:
    """The group for messages between hosts. The first call makes it, with that timeout.

    On GPUs it is a second group, over gloo, so that these messages never wait for the device.
    """
    global _host_group
    if _host_group is None and dist.get_backend() != "gloo":
        _host_group = dist.new_group(backend="gloo", timeout=timeout)
    return _host_group


def gather(value: T) -> list[T]:
    """Every process's value, in rank order."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=host_group())
    return values


def all_reduce_sum(number: float) -> float:
    """The sum over all processes."""
    if world_size() == 1:
        return number
    tensor = torch.tensor(number, dtype=torch.float64)
    dist.all_reduce(tensor, group=host_group())
    return tensor.item()


def broadcast_buffers(model: torch.nn.Module) -> None:
    """Give all processes the buffers of process 0. BatchNorm's statistics differ after a step."""
    if world_size() > 1:
        ignored = ignored_by_ddp(model)
        buffers = [buffer for name, buffer in model.named_buffers() if name not in ignored]
        # An expanded tensor cannot be written to.
        writable = [each for each in buffers if each.is_contiguous() or 0 not in each.stride()]
        in_few_messages(partial(dist.broadcast, src=0), writable)


def in_few_messages(collective: Callable[[Tensor], object], tensors: Iterable[Tensor]) -> None:
    """Apply an in-place collective to dense tensors. Small ones of one type travel together."""
    buckets: list[list[Tensor]] = []
    filling: dict[Any, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        kind = tensor.device, tensor.dtype
        bucket, size = filling.get(kind, ([], 0))
        if not bucket or size + tensor.nbytes > _BUCKET_BYTES:
            buckets.append(bucket := [])
            size = 0
        bucket.append(tensor.detach())
        filling[kind] = bucket, size + tensor.nbytes
    for bucket in buckets:
        if len(bucket) == 1 and bucket[0].is_contiguous():
            collective(bucket[0])
            continue
        collective(message := torch.cat([tensor.flatten() for tensor in bucket]))
        for tensor, part in zip(bucket, message.split([t.numel() for t in bucket]), strict=True):
            tensor.data.copy_(part.view(tensor.shape))


def on_each(work: Callable[[], T]) -> list[T]:
    """Do the work on every process. All get all its results, or the first of its errors."""
    outcome: Any
    try:
        outcome = work()
    except (UserError, RunError) as error:
        outcome = error
    outcomes: list[T] = gather(outcome)
    for each in outcomes:
        if isinstance(each, UserError | RunError):
            raise each
    return outcomes


def on_main(work: Callable[[], T]) -> T:
    """Do the work on process 0 while the others wait. All get its result, or an error."""
    try:
        return cast(T, on_each(lambda: work() if world_size() == 1 or is_main() else None)[0])
    except (UserError, RunError):
        raise
    except Exception as error:  # The others are still waiting for the result.
        if is_main():
            gather(RunError(f"Process 0 has failed with {type(error).__name__}: {error}"))
        raise


def wait_for_all(seconds: float) -> None:
    """Return once all processes are here, or raise RuntimeError if one is not in time."""
    if world_size() > 1:
        # `monitored_barrier` would apply the limit only on process 0.
        dist.barrier(host_group(), async_op=True).wait(timedelta(seconds=seconds))


def main_first(work: Callable[[], T]) -> T:
    """Do the work on process 0, and then on the others.

    Before version 1.16, Accelerate's `main_process_first` waits on a GPU even in a group of CPUs.
    """
    if not is_main():
        gather(None)
    result = work()
    if is_main():
        gather(None)
    return result


class Poll:
    """Lets a loop ask at every turn whether any process has news, without a message each turn.

    The processes meet about five times a second and, as they meet, settle how many turns to skip.
    """

    def __init__(self) -> None:
        self._skip, self._turns, self._since = 0, 0, time.monotonic()

    def __call__(self, news: int) -> int:
        """The largest `news` of any process if they meet in this turn, and otherwise 0."""
        if world_size() == 1:
            return news
        self._turns += 1
        if self._turns <= self._skip:
            return 0
        pace = (time.monotonic() - self._since) / self._turns
        message = torch.tensor([news, pace], dtype=torch.float64)
        dist.all_reduce(message, dist.ReduceOp.MAX, group=host_group())
        agreed, slowest = message.tolist()
        self._skip = min(int(0.2 / max(slowest, 1e-6)), 2 * self._skip + 1, 31)
        self._turns, self._since = 0, time.monotonic()
        return int(agreed)
