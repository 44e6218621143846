"""Take the batches of an ordinary DataLoader, or of any iterable, as global batches."""

import sys
from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard

from trainlib.data.batches import GlobalBatch, MicroBatch
from trainlib.data.build import is_stream
from trainlib.data.nested import is_column, leaves, map_nest
from trainlib.errors import UserError


def as_global_batch(
    data: Any, accelerator: Accelerator, number: int = 0, samples: int | None = None
) -> GlobalBatch:
    """Take an ordinary batch as this process's equal share of a step."""
    if isinstance(data, GlobalBatch):
        return data
    if samples is None:
        samples = next((shape[0] for shape in _shapes(data)), 1)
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
    processes, sampler = accelerator.num_processes, getattr(loader, "batch_sampler", None)
    size, shards = getattr(sampler, "batch_size", None) or 0, 1  # Of a full batch on one process.
    if isinstance(sampler, BatchSamplerShard):
        size //= processes if sampler.split_batches else 1
        sampler, shards = sampler.batch_sampler, processes
    order = getattr(sampler, "sampler", None)
    length = len(order) if size and isinstance(order, Sized) else sys.maxsize
    axis = 0  # That of the samples.
    for number, data in islice(enumerate(loader), start, None):
        left = length - number * size * shards
        planned, shapes = size if shards > 1 else min(size, left), _shapes(data)
        if size and shapes and shapes[0][1:] == (planned,) and shapes[0][0] != planned:
            # Either time comes first, or a short batch has that many features by chance.
            is_time_first = shapes[0][0] > size or all(planned in shape for shape in shapes)
            axis = max(axis, int(is_time_first))
        samples = planned
        if not any(shape[0] == planned for shape in shapes):  # It may hold fewer than planned.
            samples = shapes[0][axis] if shapes else planned or 1
        batch = as_global_batch(data, accelerator, number, samples)
        if shards == 1:  # Without Accelerate's sampler, only its loader knows of padding.
            is_last, planned = getattr(loader, "end_of_dataloader", False), samples
            left = getattr(loader, "remainder", 0) if is_last else 0
        if processes > 1 and 0 < left < planned * processes:  # The rest are duplicates.
            batch.samples, (micro,) = left, batch.micro_batches
            micro.samples = min(max(left - accelerator.process_index * planned, 0), planned)
            if micro.samples not in (0, samples):  # With none, it serves as a filler.
                micro.data = _shorten(loader, data, planned, micro.samples, axis)
        yield batch


def _shorten(loader: Any, data: Any, full: int, real: int, axis: int) -> Any:
    """Only the first `real` of a batch's samples."""
    shapes = _shapes(data)
    if shapes[:1] == [(full, full)] and not is_stream(loader.dataset):
        # A batch of one sample shows which axis is which.
        axis = int(_shapes(loader.collate_fn([loader.dataset[0]]))[0][0] > 1)
    if not shapes or shapes[0][axis : axis + 1] != (full,):
        raise UserError(
            "Accelerate has filled the last batch with duplicates, and they cannot be cut out of "
            "what this collate function returns. Use build_loader in place of the DataLoader."
        )

    def shorten(leaf: Any) -> Any:
        if axis and getattr(leaf, "shape", ())[1:2] == (full,):
            return leaf[:, :real]
        return leaf[:real] if is_column(leaf) and len(leaf) == full else leaf

    return map_nest(shorten, data)


def _shapes(data: Any) -> list[tuple[int, ...]]:
    """The first two axes of each column."""
    columns = filter(is_column, leaves(data))
    return [(len(column), *getattr(column, "shape", ())[1:2]) for column in columns]
