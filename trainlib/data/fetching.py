"""Read and collate micro-batches, with the same random numbers in any process."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from trainlib.data.attributes import Counters
from trainlib.data.batches import GlobalBatch
from trainlib.data.collate import collate_and_count
from trainlib.data.generated import GeneratedData
from trainlib.data.generators import PrivateGenerators
from trainlib.data.nested import copy_nest
from trainlib.data.workers import Environment, fetch_in_workers
from trainlib.seeding import seed_generators

T = TypeVar("T")

# What it takes to fetch one micro-batch: its indices, its seed, and the counters that a worker's
# copy of the `Progress` is to have meanwhile, if any.
Task = tuple[Any, int, dict[str, Any]]


@dataclass
class Fetcher:
    """Reads and collates the micro-batch of a task, with the same random numbers in any process.

    To a DataLoader's workers, it is a dataset whose indices are tasks.

    Args:
        dataset: The user's dataset. With None, a task holds samples in place of indices, as it
            does for a stream.
        collate_fn: The user's collate function, or None for torch's.
        device: The device whose generator is seeded too. Workers are given the CPU.
        progress: The `Progress` that the dataset reads, to be set to each task's counters.
        counts: Whether to find out if the collate function has left samples out.
        is_batched: False for `DataLoader(batch_size=None)`. A task then holds a single index, and
            the dataset's item is the whole batch.
    """

    # It is unpickled first, since it tells a worker from where to import the dataset's class.
    environment: Environment = field(default_factory=Environment, init=False)
    dataset: Any
    collate_fn: Callable[[Any], Any] | None
    device: torch.device
    progress: Counters | None
    counts: bool = True
    is_batched: bool = True
    generators: PrivateGenerators | None = None  # Found at the first fetch, in each worker.

    def __getitem__(self, task: Task) -> tuple[Any, int]:
        """Return the task's collated batch, and the number of samples in it."""
        if self.generators is None:
            # The dataset may create a generator on first use, too late for it to be seeded. So look
            # again after the first fetch, and repeat that fetch if there is a new generator.
            before = PrivateGenerators(self.dataset, self.collate_fn)
            fetched = self._fetch_with(before, task)
            self.generators = PrivateGenerators(self.dataset, self.collate_fn)
            if self.generators.found.keys() <= before.found.keys():
                return fetched
        return self._fetch_with(self.generators, task)

    def _fetch_with(self, generators: PrivateGenerators, task: Task) -> tuple[Any, int]:
        """Fetch with the data's own generators seeded for this task, and restore them after."""
        if not generators.found:
            return self._fetch(*task)
        _, seed, _ = task
        with generators.preserved():
            generators.seed(seed)
            return self._fetch(*task)

    def _fetch(self, indices: Any, seed: int, counters: dict[str, Any]) -> tuple[Any, int]:
        """Seed the global generators, read the samples, and collate and count them."""
        seed_generators(seed, self.device)
        worker_info = get_worker_info()
        if worker_info is not None:
            # User code may draw from this read-only seed, so it must not depend on the worker.
            object.__setattr__(worker_info, "seed", seed)
        if counters:  # A worker runs ahead, so set its copy of the Progress to this task's step.
            vars(self.progress).update(counters)

        if not self.is_batched:  # The task comes from a DataLoader, which always has a collate_fn.
            return self.collate_fn(self.dataset[indices]), 1  # type: ignore[misc]
        if isinstance(self.dataset, GeneratedData):
            batch = self.dataset.generate(len(indices))
            if self.collate_fn is not None:
                batch = self.collate_fn(batch)
            return batch, len(indices)

        if self.dataset is None:  # A stream's task holds the samples themselves.
            samples = indices
        elif hasattr(self.dataset, "__getitems__"):
            samples = self.dataset.__getitems__(indices)
        else:
            samples = [self.dataset[index] for index in indices]
        if self.collate_fn is None:
            return default_collate(samples), len(samples)
        if self.counts and isinstance(samples, list):  # `__getitems__` may return a whole batch.
            return collate_and_count(self.collate_fn, samples, len(indices))
        return self.collate_fn(samples), len(indices)


def fetch_all(
    fetcher: Fetcher,
    tasks: Iterable[Task],
    workers: int,
    device: torch.device,
    **options: Any,
) -> Iterator[tuple[Any, int]]:
    """Return an iterator of `fetcher[task]` for each task, computed by workers if there are any.

    `device` is where the batches will go. It and the `options` are for `fetch_in_workers`.
    """
    if not workers:
        return (_fetch_on_one_thread(fetcher, task) for task in tasks)
    return fetch_in_workers(fetcher, tasks, workers, device, **options)


def _fetch_on_one_thread(fetcher: Fetcher, task: Task) -> tuple[Any, int]:
    """Fetch as a worker would: the last bits of a large sum depend on the number of threads."""
    threads = torch.get_num_threads()
    if threads == 1:
        return fetcher[task]
    torch.set_num_threads(1)
    try:
        return fetcher[task]
    finally:
        torch.set_num_threads(threads)


def fill_batch(batch: GlobalBatch, fetched: Iterator[tuple[Any, int]], processes: int) -> None:
    """Replace the indices in each micro-batch by the next fetched data, and correct the counts.

    A micro-batch that has lost all its samples to the collate function becomes a filler.
    """
    micro_batches = batch.micro_batches
    for micro in micro_batches:
        requested = len(micro.data)
        micro.data, kept = next(fetched)
        # A filler is fetched too, but its `samples` is 0 already. `not kept` catches its loss.
        if kept < micro.samples or not kept:
            micro.samples = kept
            micro.dropped = requested - kept
            # The total must be the same on all processes, and the others do not know of this loss.
            # So with several it stays, and `MicroBatch.count` demands `count_items` instead.
            if processes == 1:
                batch.samples -= micro.dropped
    if not all(micro.samples for micro in micro_batches):
        # Fillers go last. Their own data may be unusable, so they get a copy of a real one's.
        micro_batches.sort(key=lambda micro: not micro.samples)
        first = micro_batches[0]
        for micro in micro_batches:
            if first.samples and not micro.samples:
                micro.data = copy_nest(first.data)


def read_twice(source: Iterator[T]) -> tuple[Iterator[T], Iterator[T]]:
    """Return two iterators over the same items, so that one can run ahead to prefetch them.

    `itertools.tee` would keep up to 57 batches alive after both iterators have passed them.
    """

    def read(own_backlog: deque[T], other_backlog: deque[T]) -> Iterator[T]:
        while own_backlog:
            yield own_backlog.popleft()
        for item in source:
            other_backlog.append(item)
            yield item
            while own_backlog:
                yield own_backlog.popleft()

    first: deque[T] = deque()
    second: deque[T] = deque()
    return read(first, second), read(second, first)


def is_datasets_stream(dataset: object) -> bool:
    """Return whether this is an `IterableDataset` of the `datasets` library."""
    datasets = sys.modules.get("datasets")  # Slow to import.
    return datasets is not None and isinstance(dataset, datasets.IterableDataset)


def is_stream(dataset: object) -> bool:
    """Return whether this is an iterable dataset, of torch or of the `datasets` library."""
    return isinstance(dataset, IterableDataset) or is_datasets_stream(dataset)
