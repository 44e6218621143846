"""A loader for datasets that can only be read from front to back."""

import copy
import logging
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice, tee
from typing import Any, NamedTuple

import torch

from trainlib.batches import GlobalBatch, MicroBatch
from trainlib.dealing import Split
from trainlib.errors import UserError
from trainlib.fetching import Fetcher
from trainlib.processes import gather
from trainlib.seeding import derive_seed, seed_generators

log = logging.getLogger("trainlib")


class _Step(NamedTuple):
    micro_batches: list[MicroBatch]  # With lists of samples as their data, not yet collated.
    samples: int
    number: int
    position: Any  # The dataset's state after this step, if it has one.


def _stages(dataset: Any) -> set[str]:
    """The class names along a `datasets` pipeline. It offers no public way to ask."""
    names = set()
    pending: list[Any] = [getattr(dataset, "_ex_iterable", None)]
    while pending:
        names.add(type(stage := pending.pop()).__name__)
        pending += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
        pending += getattr(stage, "ex_iterables", [])
    return names


class StreamLoader:
    """What `build_loader` returns for an iterable dataset. An epoch is one pass. Save it too.

    A `datasets` stream with enough shards is divided among the processes, for training. Any other
    stream is read whole by each process, which collates only its own share of it.
    """

    def __init__(
        self, dataset: Any, fetcher: Fetcher, split: Split, *, rank: int, seed: int
    ) -> None:
        self.dataset, self.collate_fn = dataset, fetcher.collate_fn
        self.split, self.seed, self.steps_per_epoch, self.iteration = split, seed, None, 0
        self._fetcher, self._rank, self._part = fetcher, rank, dataset
        datasets, stages = sys.modules.get("datasets"), _stages(dataset)
        # Divided, `skip` and `take` would pick other samples, and mix up training and validation.
        self.is_divided = bool(
            datasets
            and isinstance(dataset, datasets.IterableDataset)
            and 1 < split.processes <= split.micro_batches
            and (
                dataset.num_shards % split.processes == 0
                or dataset.num_shards > 4 * split.processes
            )
            and not stages & {"SkipExamplesIterable", "TakeExamplesIterable"}
        )
        if self.is_divided:
            self._part = dataset.shard(split.processes, rank, contiguous=False)
        # A shuffle buffer's contents are not in the state: a jump would lose those samples.
        self._can_jump = (
            hasattr(dataset, "load_state_dict") and "BufferShuffledExamplesIterable" not in stages
        )
        self._position: tuple[int, int, Any] | None = None  # The epoch, its steps, and the state.

    def __iter__(self) -> Iterator[GlobalBatch]:
        return self.global_batches(epoch=self.iteration)

    def set_epoch(self, epoch: int) -> None:
        self.iteration = epoch

    def global_batches(
        self, *, epoch: int = 0, start: int = 0, purpose: str = "train"
    ) -> Iterator[GlobalBatch]:
        seed, training = derive_seed(self.seed, f"{purpose}/{epoch}"), purpose == "train"
        if training:
            self.iteration = epoch + 1
        steps, ahead = tee(self._read(seed, epoch, start, training))
        fetched = self._fetcher.run(
            (([(m.data, m.number) for m in step.micro_batches]) for step in ahead), seed, training
        )
        for done, step in enumerate(steps, start + 1):
            micro_batches = [replace(m, data=next(fetched)) for m in step.micro_batches]
            if training:
                self._position = epoch, done, step.position
            yield GlobalBatch(micro_batches, step.samples, step.number, seed)

    def _read(self, seed: int, epoch: int, start: int, training: bool) -> Iterator[_Step]:
        dataset, is_divided = (self._part, self.is_divided) if training else (self.dataset, False)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        *at, state = self._position or (0, 0, None)
        if jumps := training and state is not None and at == [epoch, start]:
            dataset.load_state_dict(state)
        elif start:
            log.info(f"Reading the stream's first {start:,} batches again, to pass over them.")
        reader = f"read/{self._rank if is_divided else 0}"
        seed_generators(derive_seed(seed, reader, -1))
        source, split = iter(dataset), self.split
        sizes = [len(cut) for cut in torch.arange(split.batch_size).split(split.micro_batch_size)]
        wanted = sum(sizes[self._rank :: split.processes]) if is_divided else split.batch_size
        for step in count(start if jumps else 0):
            seed_generators(derive_seed(seed, reader, step))
            samples = list(islice(source, wanted))
            if step < start:
                continue
            counts = gather(len(samples)) if is_divided else [len(samples)]
            if sum(counts) < (split.batch_size if split.drop_last else 1):
                if is_divided and split.drop_last and max(counts) >= sum(sizes[:: split.processes]):
                    log.warning(
                        "One process's shards have run dry: drop_last skips the others' rest."
                    )
                if not step:
                    raise UserError("The stream is empty, or with drop_last shorter than a batch.")
                return
            first = step * split.micro_batches
            if is_divided:
                micro_batches = self._cut_own(samples, counts, first)
            else:
                order = torch.arange(len(samples))
                deal = replace(split, size=len(samples)).deal
                micro_batches = [
                    MicroBatch([samples[i] for i in indices], len(indices) * (not fills), first + n)
                    for indices, n, fills in next(
                        deal(order, self._rank, 0, 0, training=training)
                    ).shares
                ]
            state = copy.deepcopy(dataset.state_dict()) if training and self._can_jump else None
            yield _Step(micro_batches, sum(counts), first, state)

    def _cut_own(self, samples: list[Any], counts: list[int], first: int) -> list[MicroBatch]:
        """A process whose shards have run dry borrows a filler, so that none waits for it."""
        size, cuts = self.split.micro_batch_size, self.split.cut(samples)
        filler = max(gather(samples[:size]), key=len) if not all(counts) else cuts[0]
        own = [
            MicroBatch(cut, len(cut), first + self._rank + i * self.split.processes)
            for i, cut in enumerate(cuts)
        ]
        return own + [MicroBatch(filler, 0, first)] * (-(-max(counts) // size) - len(own))

    def _layout(self) -> list[int]:
        split = self.split
        return [split.batch_size] + [split.processes, split.micro_batch_size] * self.is_divided

    def state_dict(self) -> dict[str, Any]:
        """Call it on all processes."""
        positions = gather(self._position) if self.is_divided else [self._position]
        return {"layout": self._layout(), "positions": positions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("layout") == self._layout():
            self._position = state["positions"][self._rank if self.is_divided else 0]
        else:
            log.warning(
                "The stream was divided differently (processes, batch or micro-batch size), so its "
                "position cannot be kept: in this epoch, some samples may repeat or be missed."
            )
