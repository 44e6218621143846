"""A loader for datasets that can only be read from front to back."""

import copy
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, NamedTuple

from trainlib.data.batches import GlobalBatch, MicroBatch, ceil_div
from trainlib.data.loader import Loader, read_twice
from trainlib.distributed.collectives import gather
from trainlib.errors import UserError
from trainlib.internals import has_shuffle_buffer, skips_or_takes
from trainlib.seeding import derive_seed, seed_generators

log = logging.getLogger("trainlib")


class _Step(NamedTuple):
    batch: GlobalBatch  # With lists of samples as its data, not yet collated.
    state: Any  # The dataset's state after this step, if it has one.


def is_datasets_stream(dataset: Any) -> bool:
    datasets = sys.modules.get("datasets")  # Slow to import.
    return datasets is not None and isinstance(dataset, datasets.IterableDataset)


@dataclass(eq=False, repr=False, kw_only=True)
class StreamLoader(Loader):
    """What `build_loader` returns for an iterable dataset. An epoch is one pass. Save it too.

    A `datasets` stream with enough shards is divided among the processes, for training. Any other
    stream is read whole by each process, which collates only its own share of it.
    """

    def __post_init__(self) -> None:
        self.is_divided = not self.max_samples and self._can_divide()
        self._part = self.dataset
        if self.is_divided:
            self._part = self.dataset.shard(self.sampler.processes, self.rank, contiguous=False)
        # A shuffle buffer's contents are not in the state: a jump would lose those samples.
        loses_samples = is_datasets_stream(self.dataset) and has_shuffle_buffer(self.dataset)
        self._can_jump = hasattr(self.dataset, "load_state_dict") and not loses_samples
        self._beginning = None
        if self.max_samples and self._can_jump:  # A pass that is cut short leaves it midway.
            self._beginning, self._can_jump = copy.deepcopy(self.dataset.state_dict()), False
        self._position: tuple[int, int, Any] | None = None  # The epoch, its steps, and the state.

    def _can_divide(self) -> bool:
        processes = self.sampler.processes
        if not (is_datasets_stream(self.dataset) and 1 < processes <= self.sampler.micro_batches):
            return False
        shards = self.dataset.num_shards
        is_even_enough = shards % processes == 0 or shards > 4 * processes
        # Divided, `skip` and `take` would pick other samples, and mix up training and validation.
        return is_even_enough and not skips_or_takes(self.dataset)

    def global_batches(
        self, *, epoch: int = 0, start: int = 0, purpose: str = "train"
    ) -> Iterator[GlobalBatch]:
        seed, training = derive_seed(self.seed, f"{purpose}/{epoch}"), purpose == "train"
        if training:
            self.iteration = epoch + 1
        steps, ahead = read_twice(self._read(seed, epoch, start, purpose))
        fetched = self._fetch(None, (step.batch for step in ahead), seed, training)
        for steps_done, (batch, state) in enumerate(steps, start + 1):
            for micro in batch.micro_batches:
                micro.data = next(fetched)
            if training:
                self._position = epoch, steps_done, state
            yield batch

    def _read(self, seed: int, epoch: int, start: int, purpose: str) -> Iterator[_Step]:
        training = purpose == "train"
        is_divided = training and self.is_divided
        dataset = self._part if training else self.dataset
        read_epoch = 0 if self.max_samples else epoch  # The first few samples stay the same.
        read_seed = derive_seed(self.seed, f"{purpose}/{read_epoch}")
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(read_epoch)
        if self._beginning is not None:
            dataset.load_state_dict(copy.deepcopy(self._beginning))
        has_jumped = training and self._jump(epoch, start)
        if start and not has_jumped:
            log.info(f"Reading the stream's first {start:,} batches again, to pass over them.")
        reader = f"read/{self.rank if is_divided else 0}"
        seed_generators(derive_seed(read_seed, reader, -1))
        source = islice(dataset, self.max_samples)
        wanted = self._full_share(self.rank) if is_divided else self.sampler.batch_size
        for step in count(start if has_jumped else 0):
            seed_generators(derive_seed(read_seed, reader, step))
            samples = list(islice(source, wanted))
            if step < start:
                continue
            counts = gather(len(samples)) if is_divided else [len(samples)]
            if self._has_ended(counts, step):
                return
            first = step * self.sampler.micro_batches
            if is_divided:
                micro_batches = self._cut_own(samples, counts, first)
            else:
                micro_batches = self.sampler.share_of(samples, self.rank, first, training=training)
            state = copy.deepcopy(dataset.state_dict()) if training and self._can_jump else None
            yield _Step(GlobalBatch(micro_batches, sum(counts), first, seed), state)

    def _jump(self, epoch: int, start: int) -> bool:
        """Go to that step through the dataset's own state, if it is at hand."""
        saved_epoch, saved_step, state = self._position or (0, 0, None)
        if state is None or not self._can_jump or (saved_epoch, saved_step) != (epoch, start):
            return False
        self._part.load_state_dict(state)
        return True

    def _full_share(self, rank: int) -> int:
        """How many samples of a full step that process reads from a divided stream."""
        cuts = self.sampler.cut(list(range(self.sampler.batch_size)), training=False)
        return sum(map(len, cuts[rank :: self.sampler.processes]))

    def _has_ended(self, counts: list[int], step: int) -> bool:
        """Whether these numbers of samples, one for each reader, are too few for a step."""
        drop_last = self.sampler.drop_last
        if sum(counts) >= (self.sampler.batch_size if drop_last else 1):
            return False
        if drop_last and len(counts) > 1 and max(counts) >= self._full_share(0):
            log.warning("One process's shards have run dry: drop_last skips the others' rest.")
        if not step:
            raise UserError("The stream is empty, or with drop_last shorter than a batch.")
        return True

    def _cut_own(self, samples: list[Any], counts: list[int], first: int) -> list[MicroBatch]:
        """A process whose shards have run dry borrows a filler, so that none waits for it."""
        size, cuts = self.sampler.micro_batch_size, self.sampler.cut(samples)
        filler = cuts[0] if all(counts) else max(gather(samples[:size]), key=len)
        own = [
            MicroBatch(cut, len(cut), first + self.rank + index * self.sampler.processes)
            for index, cut in enumerate(cuts)
        ]
        missing = ceil_div(max(counts), size) - len(own)
        return own + [MicroBatch(filler, 0, first) for _ in range(missing)]

    def _layout(self) -> list[int]:
        sampler = self.sampler
        if self.is_divided:
            return [sampler.batch_size, sampler.processes, sampler.micro_batch_size]
        return [sampler.batch_size]

    def state_dict(self) -> dict[str, Any]:
        """Call it on all processes."""
        positions = gather(self._position) if self.is_divided else [self._position]
        return super().state_dict() | {"layout": self._layout(), "positions": positions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state.get("layout") == self._layout():
            self._position = state["positions"][self.rank if self.is_divided else 0]
        else:
            log.warning(
                "The stream was divided differently (processes, batch or micro-batch size), so its "
                "position cannot be kept: in this epoch, some samples may repeat or be missed."
            )
