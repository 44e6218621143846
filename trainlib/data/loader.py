"""A loader whose batches depend on (seed, epoch, step) alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainlib.data.attributes import Counters
from trainlib.data.batch_sampler import BatchSampler
from trainlib.data.batches import GlobalBatch
from trainlib.data.columns import as_rows, collate_columns, is_arrow_dataset, tensor_reader
from trainlib.data.fetching import Fetcher, Task, fetch_all, fill_batch, read_twice
from trainlib.data.generated import GeneratedData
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
    drawn_seed: int  # Used if no seed was given. Checkpoints hold it.
    rank: int
    device: torch.device
    num_workers: int
    progress: Counters | None
    name: str
    max_samples: int | None = None
    steps_per_epoch: int | None  # None for a stream whose length is unknown, or is not relied on.
    epoch: int = 0  # The epoch that the next `for` reads.
    position: int = 0  # The steps of that epoch that it skips: 0, except after `load_state`.
    # What a checkpoint holds: the epoch of the last training batch, and that epoch's steps so far.
    _reached: tuple[int, int] = (0, 0)

    @property
    def seed(self) -> int:
        """The seed from which the order and all draws are derived."""
        seed = self.drawn_seed if self.given_seed is None else self.given_seed
        return derive_seed(seed, self.name)

    @property
    def batch_sampler(self) -> BatchSampler:
        """The `sampler`, under the name that a `DataLoader` has for it."""
        return self.sampler

    def __iter__(self) -> Iterator[GlobalBatch]:
        """Return an iterator over the next epoch, for a loop that calls `train_step` itself."""
        batches = self.global_batches(epoch=self.epoch, start=self.position)
        self.set_epoch(self.epoch + 1)  # Now, since `zip` may never ask for a batch.
        return self._restore_generators_after(batches)

    def _restore_generators_after(self, batches: Iterator[GlobalBatch]) -> Iterator[GlobalBatch]:
        """Yield the batches, and give the caller's random generators back when the loop ends."""
        with borrowing_generators(self.device):
            yield from batches

    def set_epoch(self, epoch: int) -> None:
        """Make the next `for` read `epoch`. A loaded position in that same epoch is kept."""
        if epoch != self.epoch:
            self.epoch = epoch
            self.position = 0

    def global_batches(
        self, *, epoch: int = 0, start: int = 0, purpose: str = "train", step: int | None = None
    ) -> Iterator[GlobalBatch]:
        """Yield an epoch from its batch `start` on. `step` is the number of the run's steps so far.

        Any `purpose` but "train" leaves the loader's state as it is, and does not shuffle.
        """
        if purpose != "train":
            yield from self._batches(epoch, start, purpose, salt="")
            return
        self.epoch = epoch + 1
        self.position = 0
        # Seeds follow a batch's number. If the run has had another batch size, its step is not the
        # one that `epoch` and `start` imply, and the numbers ahead may have been used already.
        salt = ""
        if step is not None and self.steps_per_epoch:
            shift = step - epoch * self.steps_per_epoch - start
            if shift:
                salt = f"{self.sampler.batch_size}/{shift}"
        for position, batch in enumerate(self._batches(epoch, start, purpose, salt), start + 1):
            self._reached = epoch, position
            yield batch
        self._reached = epoch + 1, 0

    @abstractmethod
    def _batches(self, epoch: int, start: int, purpose: str, salt: str) -> Iterator[GlobalBatch]:
        """Yield the fetched batches. A `salt` changes all draws, but not the samples' order."""

    def state_dict(self) -> dict[str, Any]:
        """Return how far training has read, and the drawn seed."""
        return {"place": self._reached, "drawn_seed": self.drawn_seed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a saved position. Older checkpoints lack some of the keys."""
        self._reached = state.get("place", self._reached)
        self.epoch, self.position = self._reached
        self.drawn_seed = state.get("drawn_seed", 0)

    def _fetch(
        self, dataset: Any, batches: Iterable[GlobalBatch], seed: int, training: bool
    ) -> Iterator[tuple[Any, int]]:
        """Return an iterator of the collated data and the sample count of each micro-batch."""
        # Workers have a copy of the Progress and run ahead, so each task tells them its step.
        progress = self.progress if self.num_workers else None
        counters_now = progress.counters() if progress else {}
        device = CPU if self.num_workers else self.device

        # Generated samples come from their seeds, so `max_samples` needs the same ones each epoch.
        repeats_seeds = self.max_samples and isinstance(dataset, GeneratedData)
        micro_batches_per_epoch = self.sampler.steps * self.sampler.micro_batches

        def tasks() -> Iterator[Task]:
            for steps_ahead, batch in enumerate(batches):
                counters = dict(counters_now)
                if counters and training:
                    counters["step"] += steps_ahead
                    counters["step_in_epoch"] += steps_ahead
                for micro in batch.micro_batches:
                    indices = micro.data.tolist() if isinstance(micro.data, Tensor) else micro.data
                    number = micro.number
                    if repeats_seeds:
                        number %= micro_batches_per_epoch
                    yield indices, derive_seed(seed, "fetch", number), counters

        if self.collate_fn is None and is_arrow_dataset(dataset):
            # All of a task's indices are one item, and `collate_columns` counts its samples.
            fetcher = Fetcher(dataset, collate_columns, device, progress, is_batched=False)
            by_rows = ((as_rows(dataset, task[0]), *task[1:]) for task in tasks())
            return (item for item, _ in fetch_all(fetcher, by_rows, self.num_workers, self.device))
        fetcher = Fetcher(dataset, self.collate_fn, device, progress)
        return fetch_all(fetcher, tasks(), self.num_workers, self.device)


@dataclass(eq=False, repr=False, kw_only=True)
class IndexedLoader(Loader):
    """The loader for a dataset with a length and an index. A resume reads no earlier sample."""

    shuffle: bool
    lengths: Tensor | None
    read_weights: Callable[[], Tensor] | None = None  # Returns the sample weights as they are now.

    def __post_init__(self) -> None:
        self._dataset_length = len(self.dataset)
        self._epoch_weights: Tensor | None = None  # Those that the current epoch was drawn by.

    def __len__(self) -> int:
        """Return the number of steps in an epoch."""
        return self.sampler.steps

    def state_dict(self) -> dict[str, Any]:
        """Return the position, and the epoch's sample weights if a hook has since set others."""
        state = super().state_dict()
        weights = self._epoch_weights
        if weights is not None and self.read_weights and not weights.equal(self.read_weights()):
            state["sample_weights"] = weights
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the position, and the epoch's sample weights if they still fit the dataset."""
        super().load_state_dict(state)
        weights = state.get("sample_weights")
        if weights is not None and self.read_weights and len(weights) == self.sampler.size:
            self._epoch_weights = weights

    def _batches(self, epoch: int, start: int, purpose: str, salt: str) -> Iterator[GlobalBatch]:
        if len(self.dataset) != self._dataset_length:
            raise UserError(
                f"The dataset had {self._dataset_length} samples and now has {len(self.dataset)}, "
                "but an epoch's length is fixed. To choose among its samples, change its "
                "sample_weights."
            )
        training = purpose == "train"
        seed = derive_seed(self.seed, purpose)
        size = self.sampler.size
        if training:
            if self.read_weights and (start == 0 or self._epoch_weights is None):
                self._epoch_weights = self.read_weights().clone()
            order = epoch_order(size, seed, epoch, self.shuffle, self._epoch_weights)
            if self.lengths is not None:
                order = grouped_by_length(
                    order, self.lengths, self.sampler.batch_size, seed, epoch, self.shuffle
                )
        else:
            order = torch.arange(size)
        if salt:
            seed = derive_seed(seed, salt)

        batches = self.sampler.index_batches(order, self.rank, epoch, start, training=training)
        read_tensors = tensor_reader(self.dataset) if self.collate_fn is None else None
        if not read_tensors:
            batches, ahead = read_twice(batches)
            fetched = self._fetch(self.dataset, ahead, seed, training)
        for batch in batches:
            batch.seed = seed
            for micro in batch.micro_batches:
                micro.indices = micro.data
                if read_tensors:
                    micro.data = read_tensors(micro.data)
            if not read_tensors:
                fill_batch(batch, fetched, self.sampler.processes)
            yield batch
