"""A loader whose batches depend on (seed, epoch, step) alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from trainlib.data.attributes import Counters
from trainlib.data.batch_sampler import BatchSampler
from trainlib.data.batches import GlobalBatch
from trainlib.data.fetching import Fetcher, Task, fetch_all, fill, read_twice
from trainlib.data.generated import GeneratedData
from trainlib.data.nested import to_device
from trainlib.data.order import epoch_order, grouped_by_length
from trainlib.errors import UserError
from trainlib.seeding import CPU, borrowing_generators, derive_seed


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
    def batch_sampler(self) -> BatchSampler:
        """The `sampler`, under the name that a `DataLoader` has for it."""
        return self.sampler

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
