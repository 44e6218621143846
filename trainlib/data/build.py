"""`build_loader`: check a dataset, and choose the loader for it."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader

from trainlib.data.attributes import Counters
from trainlib.data.batch_sampler import BatchSampler
from trainlib.data.batches import ceil_div
from trainlib.data.fetching import is_datasets_stream, is_stream
from trainlib.data.generated import GeneratedData
from trainlib.data.loader import IndexedLoader, Loader
from trainlib.data.streaming import StreamLoader
from trainlib.distributed.collectives import gather
from trainlib.errors import UserError
from trainlib.internals.streams import has_format
from trainlib.seeding import LAST, draw_seed

log = logging.getLogger("trainlib")


def build_loader(
    dataset: Any,
    accelerator: Accelerator,
    *,
    batch_size: int,
    micro_batch_size: int | None = None,
    shuffle: bool = True,
    drop_last: bool = False,
    weights: Sequence[float] | Tensor | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    num_workers: int = 0,
    seed: int | None = None,
    name: str = "train",
    progress: Counters | None = None,
    lengths: Sequence[float] | Tensor | None = None,
    max_samples: int | None = None,
) -> Loader:
    """Build a loader of global batches, which it cuts into micro-batches for the processes.

    Do not pass it to `accelerator.prepare`. An iterable dataset (a stream) is read in its own
    order, and to resume one you must save the loader with the rest: see docs/scaling.md.

    Args:
        dataset: Anything with a length and an index, an iterable dataset, or `GeneratedData`.
        accelerator: It gives the device and the number of processes.
        batch_size: The samples in one step, on all processes together.
        micro_batch_size: The samples in one forward pass. By default, a process's whole share.
        shuffle: Whether each training epoch has a new order. `evaluate` never shuffles.
        drop_last: Whether to leave out an epoch's last batch if it is short, also in `evaluate`.
        weights: One for each sample. A training epoch is then drawn by them, with replacement.
        collate_fn: Turns a list of samples into a micro-batch. By default, torch's does.
        num_workers: The workers of each process. They copy the dataset as each epoch starts.
        seed: Decides the order, and all that is drawn in a step. By default, `seed_everything`'s.
            Without either, one is drawn from torch's generator, so call this on all processes.
        name: The split's name. Loaders with different names draw different random numbers.
        progress: The `Progress` that the dataset or `collate_fn` reads, if any, so that workers
            keep their copies of it up to date.
        lengths: One for each sample. A training batch then holds samples of similar length.
        max_samples: Use only this many samples from the dataset's start, the same in each epoch.

    Returns:
        A loader that yields a `GlobalBatch` for each step, and goes through the next epoch each
        time it is iterated. Its `steps_per_epoch` is None for a stream without a length.
    """
    if batch_size < 1 or (micro_batch_size is not None and micro_batch_size < 1):
        raise UserError("batch_size and micro_batch_size must be at least 1.")
    if max_samples is not None and max_samples < 1:
        raise UserError(f"max_samples must be at least 1, not {max_samples}.")
    processes = accelerator.num_processes
    micro_batch_size = fit_micro_batch_size(micro_batch_size, batch_size, processes)
    full_size = _count_samples(dataset, batch_size, name)
    size = min(full_size, max_samples or full_size)
    if max_samples and (is_stream(dataset) or size < full_size):
        log.info(f"{'samples':<11}only the first {max_samples:,} of '{name}'")
    sampler = BatchSampler(size, batch_size, micro_batch_size, processes, drop_last)

    make_loader: Callable[..., Loader]
    if is_stream(dataset):
        if weights is not None:
            raise UserError("A stream cannot be drawn from by weights.")
        if lengths is not None:
            raise UserError("A stream cannot be grouped by length.")
        make_loader = StreamLoader
    else:
        if not sampler.steps:
            raise UserError(
                f"drop_last leaves nothing of the {size} samples of '{name}' at batch_size "
                f"{batch_size}. Use a smaller batch, or turn drop_last off."
            )
        if lengths is not None:
            lengths = _check_per_sample("lengths", lengths, full_size)[:size]
        is_attribute = weights is getattr(dataset, "sample_weights", None)

        def read_weights() -> Tensor:
            """Return the weights, checked. A hook may have replaced `dataset.sample_weights`."""
            current: Any = dataset.sample_weights if is_attribute else weights
            used = _check_per_sample("weights", current, full_size)[:size]
            if not used.any():
                fix = "Raise max_samples." if size < full_size else "Give some a larger one."
                raise UserError(f"The first {size} samples all have the weight 0. {fix}")
            return used

        make_loader = partial(IndexedLoader, shuffle=shuffle, lengths=lengths)
        if weights is not None:
            read_weights()  # Report a mistake now, and not when the first epoch starts.
            make_loader = partial(make_loader, read_weights=read_weights)

    if seed is None:
        seed = LAST["seed"]
    return make_loader(
        dataset=dataset if collate_fn else _with_torch_format(dataset),
        collate_fn=collate_fn,
        sampler=sampler,
        steps_per_epoch=sampler.steps or None,
        given_seed=seed,
        drawn_seed=gather(draw_seed())[0] if seed is None else 0,
        rank=accelerator.process_index,
        device=accelerator.device,
        num_workers=num_workers,
        progress=progress,
        name=name,
        max_samples=max_samples,
    )


def fit_micro_batch_size(wanted: int | None, batch_size: int, processes: int) -> int:
    """Return the micro-batch size: `wanted` or else a process's whole share, at most a batch."""
    return min(wanted or ceil_div(batch_size, processes), batch_size)


def _count_samples(dataset: Any, batch_size: int, name: str) -> int:
    """Return the number of samples in an epoch, or 0 for a stream that has no length."""
    if is_stream(dataset):
        with suppress(TypeError, NotImplementedError):
            return len(dataset)
        return 0
    is_table = hasattr(type(dataset), "iterrows")  # The index of a DataFrame gives its columns.
    if is_table or isinstance(dataset, DataLoader) or not hasattr(dataset, "__len__"):
        raise UserError(
            f"The '{name}' split must be an IterableDataset, or have a length and an index that "
            f"gives samples, as a TensorDataset has. It is a {type(dataset).__name__}."
        )
    if not len(dataset):
        raise UserError(f"The '{name}' split is empty.")
    if isinstance(dataset, GeneratedData) and dataset.batches:
        return dataset.batches * batch_size
    return len(dataset)


def _with_torch_format(dataset: Any) -> Any:
    """Make an unformatted `datasets` dataset yield tensors. Return any other dataset unchanged.

    Without a format it yields lists, which torch's collate function would transpose.
    """
    datasets = sys.modules.get("datasets")  # Slow to import.
    if datasets and isinstance(dataset, datasets.Dataset) and dataset.format["type"] is None:
        return dataset.with_format("torch", columns=dataset.format["columns"])
    if is_datasets_stream(dataset) and not has_format(dataset):
        return dataset.with_format("torch")
    return dataset


def _check_per_sample(name: str, given: Sequence[float] | Tensor, size: int) -> Tensor:
    """Return weights or lengths as a float64 tensor, after checking that each sample has one."""
    values = given if isinstance(given, Tensor) else np.array(given)
    checked = torch.as_tensor(values, dtype=torch.float64, device="cpu")
    if checked.shape != (size,):
        raise UserError(f"There are {size} samples, but {name} of shape {tuple(checked.shape)}.")
    if not (checked.isfinite().all() and checked.min() >= 0):
        raise UserError(f"Sample {name} must be finite, and not negative.")
    return checked
