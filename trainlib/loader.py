"""A loader whose batches depend on (seed, epoch, step) alone."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import tee
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from trainlib.batches import GlobalBatch, MicroBatch
from trainlib.dealing import Split, epoch_order
from trainlib.errors import UserError
from trainlib.progress import Progress
from trainlib.seeding import CPU, derive_seed, seed_generators
from trainlib.workers import Workers, one_thread


class GeneratedData:
    """A dataset that is made as training goes: `generate(n)` returns a whole batch of n samples.

    An epoch is `batches` global batches, or else `samples` samples. Whatever `generate` draws from
    the global generators is fresh in each training epoch, and the same in each validation.
    """

    def __init__(
        self,
        generate: Callable[[int], Any],
        *,
        batches: int | None = None,
        samples: int | None = None,
    ) -> None:
        if (batches is None) == (samples is None):
            raise UserError("GeneratedData takes either `batches` or `samples`.")
        self.generate, self.batches, self.samples = generate, batches, samples

    def __len__(self) -> int:
        """The count that was given, in its own unit."""
        return self.batches or self.samples or 0


@dataclass
class _Fetch:
    """Makes one micro-batch, in a worker or in the training process."""

    dataset: Any
    collate_fn: Callable[[Any], Any] | None
    device: torch.device  # Whose generator is seeded too. Workers leave the GPU alone.
    progress: Progress | None  # A worker's copy, to be set to each batch's step.

    @property
    def only_indexes(self) -> bool:
        return type(self.dataset) is TensorDataset and self.collate_fn is None

    def __getitem__(self, task: tuple[list[int], int, dict[str, Any]]) -> Any:
        indices, seed, counters = task
        seed_generators(seed, self.device)
        if counters:
            vars(self.progress).update(counters)
        if isinstance(self.dataset, GeneratedData):
            batch = self.dataset.generate(len(indices))
            return batch if self.collate_fn is None else self.collate_fn(batch)
        if hasattr(self.dataset, "__getitems__"):
            samples = self.dataset.__getitems__(indices)
        else:
            samples = [self.dataset[index] for index in indices]
        return (self.collate_fn or default_collate)(samples)


class Loader:
    """What `build_loader` returns. Its length is the number of steps in an epoch."""

    def __init__(
        self,
        fetch: _Fetch,
        split: Split,
        workers: Workers | None,
        *,
        rank: int,
        seed: int,
        shuffle: bool,
        weights: Tensor | None,
    ) -> None:
        self.dataset, self.collate_fn = fetch.dataset, fetch.collate_fn
        self.split, self.seed = split, seed
        self._fetch, self._workers, self._rank = fetch, workers, rank
        self._shuffle, self._weights = shuffle, weights
        self.iteration = 0  # The epoch after the last one that was started.

    def __len__(self) -> int:
        return self.split.steps

    def __iter__(self) -> Iterator[GlobalBatch]:
        """The next epoch, for loops that call `train_step` themselves."""
        return self.global_batches(epoch=self.iteration)

    def set_epoch(self, epoch: int) -> None:
        self.iteration = epoch

    def global_batches(
        self, *, epoch: int = 0, start: int = 0, purpose: str = "train"
    ) -> Iterator[GlobalBatch]:
        """An epoch from its step `start` on. No earlier sample is loaded."""
        seed = derive_seed(self.seed, purpose)
        training = purpose == "train"  # Evaluation goes through the dataset once, in order.
        weights = self._weights if training else None
        if training:
            self.iteration = epoch + 1
        order = epoch_order(self.split.size, seed, epoch, self._shuffle and training, weights)
        hands, ahead = tee(self.split.deal(order, self._rank, epoch, start, training=training))
        shares = ((later, share) for later, hand in enumerate(ahead) for share in hand.shares)
        now = self._fetch.progress.counters() if self._fetch.progress else {}

        def counters(later: int) -> dict[str, Any]:
            moving = ("step", "step_in_epoch") if training and now else ()
            return now | {name: now[name] + later for name in moving}

        tasks = (
            (share.indices.tolist(), derive_seed(seed, "fetch", share.number), counters(later))
            for later, share in shares
        )
        fetched: Iterator[Any]
        if self._fetch.only_indexes:
            fetched = (
                [t.index_select(0, s.indices.to(t.device)) for t in self.dataset.tensors]
                for _, s in shares
            )
        elif self._workers is None:
            fetched = map(one_thread(self._fetch.__getitem__), tasks)
        else:
            fetched = self._workers.run(tasks)
        for hand in hands:
            micro_batches = [
                MicroBatch(next(fetched), 0 if s.is_filler else len(s.indices), s.number)
                for s in hand.shares
            ]
            yield GlobalBatch(micro_batches, hand.samples, hand.number, seed)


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
    seed: int = 0,
    name: str = "train",
    progress: Progress | None = None,
) -> Loader:
    """Load global batches of `batch_size`, cut into micro-batches and dealt to the processes.

    Do not pass the result to `accelerator.prepare`. With `weights`, one for each sample, an epoch
    is drawn with replacement. Loaders with different `name`s draw different random numbers.
    If the dataset or `collate_fn` reads a Progress, pass it, and workers keep their copy in step.
    """
    if batch_size < 1 or (micro_batch_size is not None and micro_batch_size < 1):
        raise UserError("batch_size and micro_batch_size must be at least 1.")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise UserError(f"The '{name}' split must be a dataset with a length and an index.")
    size = len(dataset)
    if isinstance(dataset, GeneratedData) and dataset.batches:
        size *= batch_size
    micro_batch_size = min(
        micro_batch_size or -(-batch_size // accelerator.num_processes), batch_size
    )
    split = Split(size, batch_size, micro_batch_size, accelerator.num_processes, drop_last)
    if not size:
        raise UserError(f"The '{name}' split is empty.")
    if not split.steps:
        raise UserError(
            f"drop_last leaves nothing of the {size} samples of '{name}' at batch_size "
            f"{batch_size}. Use a smaller batch, or turn drop_last off."
        )
    device, progress = (CPU, progress) if num_workers else (accelerator.device, None)
    fetch = _Fetch(dataset if collate_fn else _as_tensors(dataset), collate_fn, device, progress)
    pin = accelerator.device.type == "cuda"
    return Loader(
        fetch,
        split,
        Workers(fetch, num_workers, pin_memory=pin) if num_workers else None,
        rank=accelerator.process_index,
        seed=derive_seed(seed, name),
        shuffle=shuffle,
        weights=None if weights is None else _check_weights(weights, size),
    )


def _as_tensors(dataset: Any) -> Any:
    """Unformatted, a `datasets` dataset yields lists, which torch's collate would transpose."""
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(dataset, datasets.Dataset) and dataset.format["type"] is None:
        return dataset.with_format("torch", columns=dataset.format["columns"])
    return dataset


def _check_weights(weights: Sequence[float] | Tensor, size: int) -> Tensor:
    checked = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
    if checked.shape != (size,):
        raise UserError(f"There are {size} samples, but weights of shape {tuple(checked.shape)}.")
    if not (checked.isfinite().all() and checked.min() >= 0 and checked.sum() > 0):
        raise UserError("Sample weights must be finite, not negative, and not all zero.")
    return checked
