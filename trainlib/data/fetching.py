"""Read and collate micro-batches, with the same random numbers in any process."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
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
from trainlib.seeding import (
    seed_generators,
)

T = TypeVar("T")


Task = tuple[Any, int, dict[str, Any]]  # A micro-batch's indices, seed and counters.


@dataclass
class Fetcher:
    """Collates the micro-batch of a task, with the same random numbers in any process."""

    # It is the first, since it says from where a worker is to import the dataset's class.
    environment: Any = field(default_factory=Environment, init=False)
    dataset: Any  # With None, a task holds the samples themselves, as it does for a stream.
    collate_fn: Callable[[Any], Any] | None
    device: torch.device  # Whose generator is seeded too. Workers leave the GPU alone.
    progress: Counters | None  # A worker's copy, to be set to each batch's step.
    counts: bool = True  # Whether to find out if the collate function has left samples out.
    is_batched: bool = True  # Otherwise a task holds one key, and the dataset's item is the batch.
    generators: PrivateGenerators | None = None  # Each worker finds its own copies.

    def __getitem__(self, task: Task) -> tuple[Any, int]:
        """The batch, and how many samples it holds."""
        if self.generators is not None:
            return self._fetch(task, self.generators)
        at_first = PrivateGenerators(self.dataset, self.collate_fn)
        fetched = self._fetch(task, at_first)
        # A generator that is made at its first use was not seeded, so that fetch is repeated.
        self.generators = PrivateGenerators(self.dataset, self.collate_fn)
        return self[task] if self.generators.found.keys() - at_first.found.keys() else fetched

    def _fetch(self, task: Task, generators: PrivateGenerators) -> tuple[Any, int]:
        if not generators.found:
            return self._collate(*task)
        with generators.kept():
            generators.seed(task[1])
            return self._collate(*task)

    def _collate(self, indices: Any, seed: int, counters: dict[str, Any]) -> tuple[Any, int]:
        seed_generators(seed, self.device)
        set_worker_seed(seed)
        if not self.is_batched and self.collate_fn:
            return self.collate_fn(self.dataset[indices]), 1
        if counters:
            vars(self.progress).update(counters)
        if isinstance(self.dataset, GeneratedData):
            batch = self.dataset.generate(len(indices))
            return batch if self.collate_fn is None else self.collate_fn(batch), len(indices)
        if self.dataset is None:
            samples = indices
        elif hasattr(self.dataset, "__getitems__"):
            samples = self.dataset.__getitems__(indices)
        else:
            samples = [self.dataset[index] for index in indices]
        if self.collate_fn is None:
            return default_collate(samples), len(samples)
        if self.counts and isinstance(samples, list):
            return collate_and_count(self.collate_fn, samples, len(indices))
        return self.collate_fn(samples), len(indices)  # `__getitems__` may make a whole batch.


def read_twice(source: Iterator[T]) -> tuple[Iterator[T], Iterator[T]]:
    """Like `itertools.tee`, which would keep up to 57 batches alive after both have read them."""
    queues: tuple[deque[T], deque[T]] = deque(), deque()

    def read(own: deque[T]) -> Iterator[T]:
        while True:
            if not own:
                for item in islice(source, 1):
                    for queue in queues:
                        queue.append(item)
            if not own:
                return
            yield own.popleft()

    return read(queues[0]), read(queues[1])


def fetch_all(
    fetcher: Fetcher, tasks: Iterable[Task], workers: int, device: torch.device, **options: Any
) -> Iterator[tuple[Any, int]]:
    """`options` are those of a `DataLoader`'s workers."""
    if not workers:
        return (_on_one_thread(fetcher, task) for task in tasks)
    pin_memory = options.pop("pin_memory", True) and device.type == "cuda"
    return fetch_in_workers(fetcher, tasks, workers, pin_memory=pin_memory, **options)


def fill(batch: GlobalBatch, fetched: Iterator[tuple[Any, int]], processes: int) -> None:
    """Give the micro-batches their data, and count only the samples that it holds."""
    for micro in batch.micro_batches:
        asked = len(micro.data)
        micro.data, held = next(fetched)
        if held < micro.samples or not held:
            micro.samples, micro.dropped = held, asked - held
            if processes == 1:  # Several must agree: see `MicroBatch.count`.
                batch.samples -= micro.dropped
    if not all(micro.samples for micro in batch.micro_batches):
        batch.micro_batches.sort(key=lambda micro: not micro.samples)
        first, *others = batch.micro_batches
        for micro in others:
            if first.samples and not micro.samples:  # It serves as a filler.
                micro.data = copy_nest(first.data)


def _on_one_thread(fetcher: Fetcher, task: Task) -> Any:
    """Fetch as a worker would: the last bits of a large sum depend on the number of threads."""
    threads = torch.get_num_threads()
    if threads == 1:
        return fetcher[task]
    torch.set_num_threads(1)
    try:
        return fetcher[task]
    finally:
        torch.set_num_threads(threads)


def is_datasets_stream(dataset: Any) -> bool:
    datasets = sys.modules.get("datasets")  # Slow to import.
    return datasets is not None and isinstance(dataset, datasets.IterableDataset)


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or is_datasets_stream(dataset)


def set_worker_seed(seed: int) -> None:
    """Make `get_worker_info().seed` the batch's, so that it is the same in whichever worker."""
    info = get_worker_info()
    if info is not None:
        object.__setattr__(info, "seed", seed)
