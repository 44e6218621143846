"""Take the batches of an ordinary DataLoader, or of any iterable, as global batches."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from accelerate import Accelerator

from trainlib.data.batches import GlobalBatch, MicroBatch
from trainlib.data.nests import is_column, map_nest


def as_global_batch(data: Any, accelerator: Accelerator, number: int = 0) -> GlobalBatch:
    """Take an ordinary batch as this process's equal share of a step."""
    if isinstance(data, GlobalBatch):
        return data
    leaves: list[Any] = []
    map_nest(leaves.append, data)
    samples = next((len(leaf) for leaf in leaves if is_column(leaf)), 1)
    first = number * accelerator.num_processes
    micro = MicroBatch(data, samples, first + accelerator.process_index)
    return GlobalBatch([micro], samples * accelerator.num_processes, first)


def global_batches(
    loader: Iterable[Any],
    accelerator: Accelerator,
    *,
    epoch: int = 0,
    start: int = 0,
    purpose: str = "train",
) -> Iterator[GlobalBatch]:
    """An epoch from its step `start` on, from `build_loader` or from an ordinary DataLoader."""
    if hasattr(loader, "global_batches"):
        batches: Iterator[GlobalBatch]
        batches = loader.global_batches(epoch=epoch, start=start, purpose=purpose)
        return batches
    if purpose == "train" and hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)
    return _ordinary_batches(loader, accelerator, start)


def _ordinary_batches(
    loader: Iterable[Any], accelerator: Accelerator, start: int
) -> Iterator[GlobalBatch]:
    for number, data in islice(enumerate(loader), start, None):
        batch = as_global_batch(data, accelerator, number)
        remainder = getattr(loader, "remainder", 0)
        if getattr(loader, "end_of_dataloader", False) and 0 < remainder < batch.samples:
            _drop_padding(batch, remainder, accelerator.process_index)
        yield batch


def _drop_padding(batch: GlobalBatch, real: int, rank: int) -> None:
    """A prepared DataLoader fills its last batch with duplicates, which must not count."""
    (micro,) = batch.micro_batches
    full = micro.samples
    batch.samples = real
    micro.samples = min(max(real - rank * full, 0), full)

    def shorten(leaf: Any) -> Any:
        return leaf[: micro.samples] if is_column(leaf) and len(leaf) == full else leaf

    if micro.samples:  # Otherwise it is all padding, and serves as a filler.
        micro.data = map_nest(shorten, micro.data)
