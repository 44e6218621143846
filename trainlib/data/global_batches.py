"""Turn whatever a script gives as its loader, or as a batch, into global batches."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderAdapter

from trainlib.data.batches import GlobalBatch, MicroBatch
from trainlib.data.nested import count_rows, is_column, map_nest
from trainlib.data.resumable import ResumableLoader, can_resume


def global_batches(
    loader: Any,
    accelerator: Accelerator,
    *,
    seed: int = 0,
    epoch: int = 0,
    start: int = 0,
    purpose: str = "train",
    step: int = 0,
) -> Iterator[GlobalBatch]:
    """Return an iterator over one epoch of any loader, as global batches.

    Args:
        loader: A loader from `build_loader` or `resumable` yields global batches itself. A
            `DataLoader` that `can_resume` accepts, prepared or not, is wrapped in a
            `ResumableLoader` for this epoch. Any other iterable of batches is read as it is.
        accelerator: The `Accelerator` of this process.
        seed: The seed for a wrapped `DataLoader`. The other kinds of loader do not use it.
        epoch: The epoch to read.
        start: The number of the epoch's batches to skip.
        purpose: "train", or "eval" for a pass that leaves the loader's epoch as it is.
        step: The number of steps that the run has made. It keeps seeds from repeating after a
            change of the batch size.
    """
    if not hasattr(loader, "global_batches"):
        is_training = purpose == "train"
        if is_training and hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        if not can_resume(loader):
            return _from_iterable(loader, accelerator, start)
        if is_training and isinstance(loader, DataLoaderAdapter):
            loader.iteration += 1  # A prepared loader counts epochs in `__iter__`, which we bypass.
        loader = ResumableLoader(loader, accelerator, seed, is_temporary=True)
    return loader.global_batches(epoch=epoch, start=start, purpose=purpose, step=step)  # type: ignore[no-any-return]


def _from_iterable(loader: Any, accelerator: Accelerator, start: int) -> Iterator[GlobalBatch]:
    """Yield the batches of any iterable as global batches. The first `start` are read and skipped.

    Accelerate pads the last batches of a prepared stream with duplicates. They are cut off here.
    """
    for number, data in islice(enumerate(loader), start, None):
        batch = as_global_batch(data, accelerator, number)
        is_last = getattr(loader, "end_of_dataloader", False)
        if is_last and accelerator.num_processes > 1 and 0 < loader.remainder < batch.samples:
            _remove_padding(batch, loader.remainder, accelerator.process_index)
        yield batch


def _remove_padding(batch: GlobalBatch, real_samples: int, rank: int) -> None:
    """Cut a batch down to its first `real_samples`, counted over the processes in rank order."""
    (micro,) = batch.micro_batches
    padded_size = micro.samples
    batch.samples = real_samples
    micro.samples = min(max(real_samples - rank * padded_size, 0), padded_size)
    rows = micro.samples or padded_size  # With no real sample it is a filler, and keeps its rows.

    def cut(leaf: Any) -> Any:
        return leaf[:rows] if is_column(leaf) and len(leaf) == padded_size else leaf

    micro.data = map_nest(cut, micro.data)


def as_global_batch(data: Any, accelerator: Accelerator, number: int = 0) -> GlobalBatch:
    """Wrap an ordinary batch, the `number`th of its loader, as this process's share of a step.

    The other processes are taken to have as many samples. A `GlobalBatch` is returned as it is.
    """
    if isinstance(data, GlobalBatch):
        return data
    samples = count_rows(data)
    first_number = number * accelerator.num_processes
    micro = MicroBatch(data, samples, first_number + accelerator.process_index)
    return GlobalBatch([micro], samples * accelerator.num_processes, first_number)
