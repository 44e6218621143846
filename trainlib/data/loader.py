"""A loader whose batches depend on (seed, epoch, step) alone."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from trainlib.data.attributes import Counters
from trainlib.data.batches import BatchSampler, GlobalBatch
from trainlib.data.collate import collate_and_count
from trainlib.data.generated import GeneratedData
from trainlib.data.generators import PrivateGenerators
from trainlib.data.nested import copy_nest, to_device
from trainlib.data.order import epoch_order, grouped_by_length
from trainlib.data.workers import Environment, fetch_in_workers, set_worker_seed
from trainlib.errors import UserError
from trainlib.seeding import CPU, borrowing_generators, derive_seed, seed_generators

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


@dataclass(eq=False, repr=False, kw_only=True)
class Loader(ABC):
    """What `build_loader` returns: it yields a GlobalBatch for each step."""

    dataset: Any
    collate_fn: Callable[[Any], Any] | None
    sampler: BatchSampler
    given_seed: int | None
    drawn_seed: int  # It serves if none was given, and checkpoints hold it.
    rank: int
    device: torch.device
    num_workers: int
    progress: Counters | None
    name: str
    max_samples: int | None = None
    iteration: int = 0  # The epoch after the last one that was started.
    steps_per_epoch: int | None = field(default=None, init=False)
    _start: int = field(default=0, init=False)  # Where a loaded state has left off in that epoch.
    _place: tuple[int, int] = field(default=(0, 0), init=False)  # An epoch, and its steps so far.

    @property
    def seed(self) -> int:
        """The seed from which the order and all draws are derived."""
        seed = self.drawn_seed if self.given_seed is None else self.given_seed
        return derive_seed(seed, self.name)

    @property
    def epoch(self) -> int:
        """The epoch that the next `for` goes on with."""
        return self.iteration

    @property
    def position(self) -> int:
        """The steps of that epoch that it passes over, after `load_state`."""
        return self._start

    def __iter__(self) -> Iterator[GlobalBatch]:
        """The next epoch, for loops that call `train_step` themselves."""
        batches = self.global_batches(epoch=self.iteration, start=self._start)
        self.set_epoch(self.iteration + 1)  # Now, since `zip` may never ask for a batch.
        return self._borrowing(batches)

    def _borrowing(self, batches: Iterator[GlobalBatch]) -> Iterator[GlobalBatch]:
        with borrowing_generators(self.device):
            yield from batches

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.iteration:
            self.iteration, self._start = epoch, 0

    def global_batches(
        self, *, epoch: int = 0, start: int = 0, purpose: str = "train", step: int | None = None
    ) -> Iterator[GlobalBatch]:
        """An epoch from its step `start` on. `step` is where the run stands."""
        if purpose != "train":
            yield from self._batches(epoch, start, purpose, "")
            return
        self.iteration, self._start = epoch + 1, 0
        # Seeds follow a batch's number. After another batch size, its number may have been used.
        steps = self.steps_per_epoch
        shift = 0 if step is None or steps is None else step - epoch * steps - start
        salt = f"{self.sampler.batch_size}/{shift}" if shift else ""
        for position, batch in enumerate(self._batches(epoch, start, purpose, salt), start + 1):
            self._place = epoch, position
            yield batch
        self._place = epoch + 1, 0

    @abstractmethod
    def _batches(self, epoch: int, start: int, purpose: str, salt: str) -> Iterator[GlobalBatch]:
        """`salt` changes all that is drawn, but not the order of the samples."""

    def state_dict(self) -> dict[str, Any]:
        return {"place": self._place, "drawn_seed": self.drawn_seed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iteration, self._start = self._place = state.get("place", self._place)
        self.drawn_seed = state.get("drawn_seed", 0)

    def _fetch(
        self, dataset: Any, batches: Iterable[GlobalBatch], seed: int, training: bool
    ) -> Iterator[Any]:
        """For each micro-batch of these batches, in order, its data and the samples in that."""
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

        return fetch_all(fetcher, tasks(), self.num_workers, self.device)


@dataclass(eq=False, repr=False, kw_only=True)
class IndexedLoader(Loader):
    """For a dataset with a length and an index. Its own length is the steps of an epoch."""

    shuffle: bool
    read_weights: Callable[[], Tensor] | None
    lengths: Tensor | None

    def __post_init__(self) -> None:
        self.steps_per_epoch = self.sampler.steps
        self._length = len(self.dataset)
        self._drawn_by: Tensor | None = None  # The sample weights of the epoch under way.

    def state_dict(self) -> dict[str, Any]:
        """It has the epoch's sample weights too, if a hook has since set others."""
        weights = self._drawn_by
        if weights is None or self.read_weights is None or weights.equal(self.read_weights()):
            return super().state_dict()
        return super().state_dict() | {"sample_weights": weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        weights = state.get("sample_weights")
        if weights is not None and self.read_weights and len(weights) == self.sampler.size:
            self._drawn_by = weights

    def __len__(self) -> int:
        return self.sampler.steps

    def _batches(self, epoch: int, start: int, purpose: str, salt: str) -> Iterator[GlobalBatch]:
        """No sample from before the step `start` is loaded."""
        seed, training = derive_seed(self.seed, purpose), purpose == "train"
        if len(self.dataset) != self._length:
            raise UserError(
                f"The dataset had {self._length} samples and now has {len(self.dataset)}, but an "
                "epoch's length is fixed. To choose among its samples, change its sample_weights."
            )
        if training:
            if self.read_weights and (not start or self._drawn_by is None):
                self._drawn_by = self.read_weights().clone()
            order = epoch_order(self.sampler.size, seed, epoch, self.shuffle, self._drawn_by)
            if self.lengths is not None:
                size = self.sampler.batch_size
                order = grouped_by_length(order, self.lengths, size, seed, epoch, self.shuffle)
        else:
            order = torch.arange(self.sampler.size)
        batches = self.sampler.index_batches(order, self.rank, epoch, start, training=training)
        seed = derive_seed(seed, salt) if salt else seed
        indexes_tensors = type(self.dataset) is TensorDataset and self.collate_fn is None
        if not indexes_tensors:
            batches, ahead = read_twice(batches)
            fetched = self._fetch(self.dataset, ahead, seed, training)
        for batch in batches:
            batch.seed = seed
            for micro in batch.micro_batches:
                micro.indices = micro.data
                if indexes_tensors:
                    micro.data = self._rows(micro.data)
            if not indexes_tensors:
                fill(batch, fetched, self.sampler.processes)
            yield batch

    def _rows(self, indices: Tensor) -> list[Tensor]:
        return [
            tensor.index_select(0, indices if tensor.is_cpu else to_device(indices, tensor.device))
            for tensor in self.dataset.tensors
        ]
