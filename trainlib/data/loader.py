"""A loader whose batches depend on (seed, epoch, step) alone."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from trainlib.data.attributes import Counters
from trainlib.data.batches import BatchSampler, GlobalBatch
from trainlib.data.changes import Changes
from trainlib.data.generated import GeneratedData
from trainlib.data.generators import find_generators, generators_in_use, warn_of_generators
from trainlib.data.nests import to_device
from trainlib.data.order import epoch_order, grouped_by_length
from trainlib.data.workers import fetch_in_workers
from trainlib.errors import UserError
from trainlib.seeding import CPU, derive_seed, seed_generators

T = TypeVar("T")
Task = tuple[list[Any], int, dict[str, Any]]  # A micro-batch's indices, seed and counters.


@dataclass
class Fetcher:
    """Collates the micro-batch of a task, with the same random numbers in any process."""

    dataset: Any  # With None, a task holds the samples themselves, as it does for a stream.
    collate_fn: Callable[[Any], Any] | None
    device: torch.device  # Whose generator is seeded too. Workers leave the GPU alone.
    progress: Counters | None  # A worker's copy, to be set to each batch's step.

    def __getitem__(self, task: Task) -> Any:
        indices, seed, counters = task
        seed_generators(seed, self.device)
        if counters:
            vars(self.progress).update(counters)
        if isinstance(self.dataset, GeneratedData):
            batch = self.dataset.generate(len(indices))
            return batch if self.collate_fn is None else self.collate_fn(batch)
        if self.dataset is None:
            samples = indices
        elif hasattr(self.dataset, "__getitems__"):
            samples = self.dataset.__getitems__(indices)
        else:
            samples = [self.dataset[index] for index in indices]
        return (self.collate_fn or default_collate)(samples)


@dataclass
class _GeneratorTrial:
    """In a fetcher's place, it gives the names of the private generators that a task draws on."""

    fetcher: Fetcher

    def __getitem__(self, task: Task) -> list[str]:
        generators = find_generators(self.fetcher.dataset, self.fetcher.collate_fn)
        return generators_in_use(generators, lambda: self.fetcher[task])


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


def _on_one_thread(fetcher: Any, task: Task) -> Any:
    """Fetch as a worker would: the last bits of a large sum depend on the number of threads."""
    threads = torch.get_num_threads()
    if threads == 1:
        return fetcher[task]
    torch.set_num_threads(1)
    try:
        return fetcher[task]
    finally:
        torch.set_num_threads(threads)


@dataclass(eq=False, repr=False, kw_only=True)
class Loader(ABC):
    """What `build_loader` returns: it yields a GlobalBatch for each step."""

    dataset: Any
    collate_fn: Callable[[Any], Any] | None
    sampler: BatchSampler
    seed: int
    rank: int
    device: torch.device
    num_workers: int
    progress: Counters | None
    name: str
    max_samples: int | None = None
    iteration: int = 0  # The epoch after the last one that was started.
    steps_per_epoch: int | None = field(default=None, init=False)
    changes: Changes = field(default_factory=Changes, init=False)
    _has_tried_generators: bool = field(default=False, init=False)

    @property
    def split(self) -> BatchSampler:
        """The name under which `sampler` was released."""
        return self.sampler

    def __iter__(self) -> Iterator[GlobalBatch]:
        """The next epoch, for loops that call `train_step` themselves."""
        return self.global_batches(epoch=self.iteration)

    def set_epoch(self, epoch: int) -> None:
        self.iteration = epoch

    @abstractmethod
    def global_batches(
        self, *, epoch: int = 0, start: int = 0, purpose: str = "train"
    ) -> Iterator[GlobalBatch]:
        """An epoch from its step `start` on."""

    def noting_changes(self) -> AbstractContextManager[None]:
        """What is set inside on the dataset or the collate function is part of this state."""
        return self.changes.noting(self._sources())

    def state_dict(self) -> dict[str, Any]:
        """An indexed loader has no position to save: the step says where it stands."""
        return {"changes": dict(self.changes.values)} if self.changes.values else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.changes.apply(self._sources(), state.get("changes", {}))

    def _sources(self) -> dict[str, Any]:
        return {"dataset": self.dataset, "collate": self.collate_fn}

    def _fetch(
        self, dataset: Any, batches: Iterable[GlobalBatch], seed: int, training: bool
    ) -> Iterator[Any]:
        """The collated data of each micro-batch of these batches, in order."""
        progress = self.progress if self.num_workers else None
        now = progress.counters() if progress else {}
        device = CPU if self.num_workers else self.device
        fetcher = Fetcher(dataset, self.collate_fn, device, progress)

        # Generated samples come from their seed, so the first few need the same ones each epoch.
        repeats = self.max_samples and isinstance(dataset, GeneratedData)
        period = self.sampler.steps * self.sampler.micro_batches if repeats else 0

        def tasks() -> Iterator[Task]:
            for steps_ahead, batch in enumerate(batches):
                counters = dict(now)
                if counters and training:
                    counters["step"] += steps_ahead
                    counters["step_in_epoch"] += steps_ahead
                for micro in batch.micro_batches:
                    indices = micro.data.tolist() if isinstance(micro.data, Tensor) else micro.data
                    number = micro.number % period if period else micro.number
                    yield indices, derive_seed(seed, "fetch", number), counters

        pending = tasks()
        if training and not self._has_tried_generators:
            self._has_tried_generators = True
            if find_generators(dataset, self.collate_fn) and (first := next(pending, None)):
                warn_of_generators(*self._run(_GeneratorTrial(fetcher), [first]))
                pending = chain([first], pending)
        return self._run(fetcher, pending)

    def _run(self, fetcher: Any, tasks: Iterable[Task]) -> Iterator[Any]:
        if not self.num_workers:
            return (_on_one_thread(fetcher, task) for task in tasks)
        pin_memory = self.device.type == "cuda"
        return fetch_in_workers(fetcher, tasks, self.num_workers, pin_memory=pin_memory)


@dataclass(eq=False, repr=False, kw_only=True)
class IndexedLoader(Loader):
    """For a dataset with a length and an index. Its own length is the steps of an epoch."""

    shuffle: bool
    read_weights: Callable[[], Tensor] | None
    lengths: Tensor | None

    def __post_init__(self) -> None:
        self.steps_per_epoch = self.sampler.steps
        self._length = len(self.dataset)

    def __len__(self) -> int:
        return self.sampler.steps

    def global_batches(
        self, *, epoch: int = 0, start: int = 0, purpose: str = "train"
    ) -> Iterator[GlobalBatch]:
        """An epoch from its step `start` on. No earlier sample is loaded."""
        seed, training = derive_seed(self.seed, purpose), purpose == "train"
        if len(self.dataset) != self._length:
            raise UserError(
                f"The dataset had {self._length} samples and now has {len(self.dataset)}, but an "
                "epoch's length is fixed. To choose among its samples, change its sample_weights."
            )
        if training:
            self.iteration = epoch + 1
            weights = self.read_weights() if self.read_weights else None
            order = epoch_order(self.sampler.size, seed, epoch, self.shuffle, weights)
            if self.lengths is not None:
                size = self.sampler.batch_size
                order = grouped_by_length(order, self.lengths, size, seed, epoch, self.shuffle)
        else:
            order = torch.arange(self.sampler.size)
        batches = self.sampler.index_batches(order, self.rank, epoch, start, training=training)
        indexes_tensors = type(self.dataset) is TensorDataset and self.collate_fn is None
        if not indexes_tensors:
            batches, ahead = read_twice(batches)
            fetched = self._fetch(self.dataset, ahead, seed, training)
        for batch in batches:
            batch.seed = seed
            for micro in batch.micro_batches:
                micro.data = self._rows(micro.data) if indexes_tensors else next(fetched)
            yield batch

    def _rows(self, indices: Tensor) -> list[Tensor]:
        return [
            tensor.index_select(0, indices if tensor.is_cpu else to_device(indices, tensor.device))
            for tensor in self.dataset.tensors
        ]
