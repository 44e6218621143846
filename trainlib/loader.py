"""A loader whose batches depend on (seed, epoch, step) alone."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import tee
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset

from trainlib.batches import GlobalBatch, MicroBatch, to_device
from trainlib.dealing import Split, epoch_order
from trainlib.errors import UserError
from trainlib.fetching import Fetcher, GeneratedData
from trainlib.progress import Progress
from trainlib.seeding import LAST, derive_seed
from trainlib.streaming import StreamLoader


class Loader:
    """What `build_loader` returns. Its length is the number of steps in an epoch."""

    def __init__(
        self,
        dataset: Any,
        fetcher: Fetcher,
        split: Split,
        *,
        rank: int,
        seed: int,
        shuffle: bool,
        weights: Tensor | None,
    ) -> None:
        self.dataset, self.collate_fn = dataset, fetcher.collate_fn
        self.split, self.seed, self.steps_per_epoch = split, seed, split.steps
        self._fetcher, self._rank = fetcher, rank
        self._shuffle, self._weights = shuffle, weights
        self.iteration = 0  # The epoch after the last one that was started.

    def __len__(self) -> int:
        return self.split.steps

    def __iter__(self) -> Iterator[GlobalBatch]:
        """The next epoch, for loops that call `train_step` themselves."""
        return self.global_batches(epoch=self.iteration)

    def set_epoch(self, epoch: int) -> None:
        self.iteration = epoch

    def state_dict(self) -> dict[str, Any]:
        """Nothing, unlike a stream's: the step says where this loader stands."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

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
        hands = self.split.deal(order, self._rank, epoch, start, training=training)
        if indexes_tensors := type(self.dataset) is TensorDataset and self.collate_fn is None:
            tensors = self.dataset.tensors
        else:
            hands, ahead = tee(hands)
            steps = ([(s.indices.tolist(), s.number) for s in hand.shares] for hand in ahead)
            fetched = self._fetcher.run(steps, seed, training)
        for shares, samples, first in hands:
            micro_batches = []
            for indices, number, is_filler in shares:
                data = [_rows(t, indices) for t in tensors] if indexes_tensors else next(fetched)
                micro_batches.append(MicroBatch(data, 0 if is_filler else indices.numel(), number))
            yield GlobalBatch(micro_batches, samples, first, seed)


def _rows(tensor: Tensor, indices: Tensor) -> Tensor:
    return tensor.index_select(0, indices if tensor.is_cpu else to_device(indices, tensor.device))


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
    progress: Progress | None = None,
) -> Loader | StreamLoader:
    """Load global batches of `batch_size`, cut into micro-batches and dealt to the processes.

    Do not pass the result to `accelerator.prepare`. With `weights`, one for each sample, an epoch
    is drawn with replacement. `seed` decides the order, and all that is drawn in a step; by default
    it is `seed_everything`'s. Loaders with different `name`s draw different random numbers.

    Workers keep their copy of the dataset: after changing it, build the loader again. If the
    dataset or `collate_fn` reads a Progress, pass it, and they keep that in step.
    An iterable dataset is read in its own order: see docs/scaling.md.
    """
    if batch_size < 1 or (micro_batch_size is not None and micro_batch_size < 1):
        raise UserError("batch_size and micro_batch_size must be at least 1.")
    processes, rank = accelerator.num_processes, accelerator.process_index
    seed = derive_seed(LAST["seed"] if seed is None else seed, name)
    micro_batch_size = min(micro_batch_size or -(-batch_size // processes), batch_size)
    split = Split(0, batch_size, micro_batch_size, processes, drop_last)
    if is_stream(dataset):
        if weights is not None:
            raise UserError("A stream cannot be drawn from by weights.")
        fetcher = Fetcher(None, collate_fn, accelerator.device, num_workers, progress)
        source = dataset if collate_fn else _as_tensors(dataset)
        return StreamLoader(source, fetcher, split, rank=rank, seed=seed)
    if not hasattr(dataset, "__len__"):
        raise UserError(
            f"The '{name}' split must be an IterableDataset, or have a length and an index."
        )
    size = len(dataset)
    if isinstance(dataset, GeneratedData) and dataset.batches:
        size *= batch_size
    split = replace(split, size=size)
    if not size:
        raise UserError(f"The '{name}' split is empty.")
    if not split.steps:
        raise UserError(
            f"drop_last leaves nothing of the {size} samples of '{name}' at batch_size "
            f"{batch_size}. Use a smaller batch, or turn drop_last off."
        )
    dataset = dataset if collate_fn else _as_tensors(dataset)
    fetcher = Fetcher(dataset, collate_fn, accelerator.device, num_workers, progress)
    drawn_by = None if weights is None else _check_weights(weights, size)
    return Loader(dataset, fetcher, split, rank=rank, seed=seed, shuffle=shuffle, weights=drawn_by)


def is_stream(dataset: Any) -> bool:
    from_datasets = getattr(sys.modules.get("datasets"), "IterableDataset", IterableDataset)
    return isinstance(dataset, (IterableDataset, from_datasets))


def _as_tensors(dataset: Any) -> Any:
    """Unformatted, a `datasets` dataset yields lists, which torch's collate would transpose."""
    if datasets := sys.modules.get("datasets"):
        if isinstance(dataset, datasets.Dataset) and dataset.format["type"] is None:
            return dataset.with_format("torch", columns=dataset.format["columns"])
        if isinstance(dataset, datasets.IterableDataset) and not dataset._formatting:
            return dataset.with_format("torch")
    return dataset


def _check_weights(weights: Sequence[float] | Tensor, size: int) -> Tensor:
    checked = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
    if checked.shape != (size,):
        raise UserError(f"There are {size} samples, but weights of shape {tuple(checked.shape)}.")
    if not (checked.isfinite().all() and checked.min() >= 0 and checked.sum() > 0):
        raise UserError("Sample weights must be finite, not negative, and not all zero.")
    return checked
