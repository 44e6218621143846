"""From sample indices to collated micro-batches, in this process or in workers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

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
    dataset: Any  # With None, a task holds the samples themselves, as it does for a stream.
    collate_fn: Callable[[Any], Any] | None
    device: torch.device  # Whose generator is seeded too. Workers leave the GPU alone.
    progress: Progress | None  # A worker's copy, to be set to each batch's step.

    def __getitem__(self, task: tuple[list[Any], int, dict[str, Any]]) -> Any:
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


class Fetcher:
    """Makes each micro-batch with the same random numbers, wherever it is made."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any] | None,
        device: torch.device,
        num_workers: int,
        progress: Progress | None,
    ) -> None:
        self.collate_fn, self._progress = collate_fn, progress if num_workers else None
        fetch = _Fetch(dataset, collate_fn, CPU if num_workers else device, self._progress)
        pin = device.type == "cuda"
        self._workers = Workers(fetch, num_workers, pin_memory=pin) if num_workers else None
        self._fetch = fetch

    def run(
        self, steps: Iterable[list[tuple[list[Any], int]]], seed: int, training: bool
    ) -> Iterator[Any]:
        """For each step, the indices and the number of each of its micro-batches."""
        now = self._progress.counters() if self._progress else {}
        moving = ("step", "step_in_epoch") if training and now else ()
        tasks = (
            (indices, derive_seed(seed, "fetch", number), now | {k: now[k] + later for k in moving})
            for later, shares in enumerate(steps)
            for indices, number in shares
        )
        if self._workers is None:
            return map(one_thread(self._fetch.__getitem__), tasks)
        return self._workers.run(tasks)
