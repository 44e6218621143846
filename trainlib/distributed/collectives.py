"""Exchange small values and buffers between the processes. With one process, this is free."""

import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainlib.distributed.processes import is_main, world_size
from trainlib.errors import RunError, UserError
from trainlib.internals.modules import ignored_by_ddp

T = TypeVar("T")

_BUCKET_BYTES = 25 * 2**20  # As DDP's.
# Like torch's default group, there is one for the life of the process.
_host_group: "dist.ProcessGroup | None" = None


def host_group(timeout: timedelta | None = None) -> "dist.ProcessGroup | None":
    """Return the process group for values on the CPU. The first call makes it, with that timeout.

    On GPUs it is a second group, over gloo, so that these messages never wait for the device. On
    CPUs it is None, which stands for torch's default group.
    """
    global _host_group
    if _host_group is None and dist.get_backend() != "gloo":
        _host_group = dist.new_group(backend="gloo", timeout=timeout)  # type: ignore[assignment]
    return _host_group


def gather(value: T) -> list[T]:
    """Return every process's value, in rank order."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=host_group())
    return values


def all_reduce_sum(number: float) -> float:
    """Return the sum of a number over all processes."""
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
        run_in_buckets(partial(dist.broadcast, src=0), writable)


def run_in_buckets(collective: Callable[[Tensor], object], tensors: Iterable[Tensor]) -> None:
    """Apply an in-place collective to dense tensors. Small ones of one dtype share a message."""
    buckets: list[list[Tensor]] = []
    # For each device and dtype: the bucket that is being filled, and its bytes so far.
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        kind = tensor.device, tensor.dtype
        bucket, size = filling.get(kind, ([], 0))
        if not bucket or size + tensor.nbytes > _BUCKET_BYTES:
            bucket = []
            buckets.append(bucket)
            size = 0
        bucket.append(tensor.detach())
        filling[kind] = bucket, size + tensor.nbytes
    for bucket in buckets:
        if len(bucket) == 1 and bucket[0].is_contiguous():
            collective(bucket[0])
            continue
        message = torch.cat([tensor.flatten() for tensor in bucket])
        collective(message)
        parts = message.split([tensor.numel() for tensor in bucket])
        for tensor, part in zip(bucket, parts, strict=True):
            tensor.data.copy_(part.view_as(tensor))


def on_each(work: Callable[[], T]) -> list[T]:
    """Call `work` on every process, and return all their results in rank order.

    If it raises a `UserError` or a `RunError` anywhere, all processes raise the first of them.
    """
    outcome: T | UserError | RunError
    try:
        outcome = work()
    except (UserError, RunError) as error:
        outcome = error
    outcomes = gather(outcome)
    for each in outcomes:
        if isinstance(each, UserError | RunError):
            raise each
    return outcomes  # type: ignore[return-value]


def on_main(work: Callable[[], T]) -> T:
    """Call `work` on process 0 while the others wait. All return its result, or raise."""
    try:
        # Until the processes have joined, each is alone and must do the work, whatever its rank.
        return on_each(lambda: work() if world_size() == 1 or is_main() else None)[0]  # type: ignore[return-value]
    except (UserError, RunError):
        raise
    except Exception as error:
        # The others still wait in `on_each`'s `gather`. Join it with an error for them to raise.
        if is_main():
            gather(RunError(f"Process 0 has failed with {type(error).__name__}: {error}"))
        raise


def wait_for_all(seconds: float) -> None:
    """Return once all processes are here, or raise RuntimeError if one is not in time."""
    if world_size() > 1:
        # `monitored_barrier` would apply the limit only on process 0.
        dist.barrier(host_group(), async_op=True).wait(timedelta(seconds=seconds))


def main_first(work: Callable[[], T]) -> T:
    """Call `work` on process 0, and then on the others. Each returns its own result.

    Before version 1.16, Accelerate's `main_process_first` waits on a GPU even in a group of CPUs.
    """
    if not is_main():
        gather(None)  # A barrier: process 0 joins it below.
    result = work()
    if is_main():
        gather(None)
    return result


class Poll:
    """Lets a loop ask in each iteration whether any process has set a flag, such as a stop request.

    A message for each call would be slow. So the processes exchange one about five times a second,
    and agree in it how many calls to skip until the next.
    """

    def __init__(self) -> None:
        self._calls_to_skip = 0
        self._calls = 0  # Since the last exchange.
        self._last_exchange = time.monotonic()

    def __call__(self, flag: int) -> int:
        """Return the largest `flag` of any process, or 0 if this call is skipped.

        A skipped call forgets its flag, so keep passing the flag until it is returned.
        """
        if world_size() == 1:
            return flag
        self._calls += 1
        if self._calls <= self._calls_to_skip:
            return 0
        seconds_per_call = (time.monotonic() - self._last_exchange) / self._calls
        message = torch.tensor([flag, seconds_per_call], dtype=torch.float64)
        dist.all_reduce(message, dist.ReduceOp.MAX, group=host_group())
        largest_flag, slowest = message.tolist()
        # Skip as many calls as fit into 0.2 seconds. In case the calls become slower, that number
        # at most doubles from one exchange to the next, and is never above 31.
        self._calls_to_skip = min(int(0.2 / max(slowest, 1e-6)), 2 * self._calls_to_skip + 1, 31)
        self._calls = 0
        self._last_exchange = time.monotonic()
        return int(largest_flag)
