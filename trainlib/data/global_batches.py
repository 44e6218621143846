"""Take whatever a script gives as its loader, or as a batch, as global batches."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderAdapter

from trainlib.data.batches import GlobalBatch, MicroBatch
from trainlib.data.nested import count_rows, is_column, map_nest
from trainlib.data.resumable import ResumableLoader, can_resume


def global_batches(
    loader: Iterable[Any], accelerator: Accelerator, *, seed: int = 0, **where: Any
) -> Iterator[GlobalBatch]:
    """An epoch from its step `start` on. `seed` is for a `DataLoader`, which has none."""
    ours: Any = loader
    if "epoch" in where and hasattr(loader, "set_epoch") and not hasattr(loader, "global_batches"):
        ours.set_epoch(where["epoch"])
    if can_resume(loader):
        if "epoch" in where and isinstance(loader, DataLoaderAdapter):  # It counts its epochs.
            ours.iteration += 1
        ours = ResumableLoader(loader, accelerator, seed, divide=False)
    elif not hasattr(loader, "global_batches"):
        return _as_they_come(loader, accelerator, where.get("start", 0))
    batches: Iterator[GlobalBatch] = ours.global_batches(**where)
    return batches


def _as_they_come(loader: Any, accelerator: Accelerator, start: int) -> Iterator[GlobalBatch]:
    """Any other iterable is read from its start. Accelerate fills up a stream's last batches."""
    for number, data in islice(enumerate(loader), start, None):
        batch = as_global_batch(data, accelerator, number)
        real = loader.remainder if getattr(loader, "end_of_dataloader", False) else 0
        if accelerator.num_processes > 1 and 0 < real < batch.samples:
            (micro,), batch.samples = batch.micro_batches, real
            full = micro.samples
            micro.samples = min(max(real - accelerator.process_index * full, 0), full)
            micro.data = _first_rows(
                data, micro.samples or full, full
            )  # With none, it is a filler.
        yield batch


def _first_rows(data: Any, rows: int, full: int) -> Any:
    return map_nest(
        lambda leaf: leaf[:rows] if is_column(leaf) and len(leaf) == full else leaf, data
    )


def as_global_batch(data: Any, accelerator: Accelerator, number: int = 0) -> GlobalBatch:
    """Take an ordinary batch as this process's equal share of a step."""
    if isinstance(data, GlobalBatch):
        return data
    samples, first = count_rows(data), number * accelerator.num_processes
    micro = MicroBatch(data, samples, first + accelerator.process_index)
    return GlobalBatch([micro], samples * accelerator.num_processes, first)
