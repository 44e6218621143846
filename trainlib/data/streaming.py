"""A loader for datasets that can only be read from front to back."""

import copy
import logging
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from trainlib.data.batch_sampler import BatchSampler
from trainlib.data.batches import GlobalBatch, MicroBatch, ceil_div
from trainlib.data.fetching import fill, is_datasets_stream, read_twice
from trainlib.data.generators import PrivateGenerators, states_of
from trainlib.data.loader import Loader
from trainlib.distributed.collectives import gather
from trainlib.errors import UserError
from trainlib.internals.streams import has_shuffle_buffer, is_split_by_node, skips_or_takes
from trainlib.seeding import derive_seed, seed_generators

log = logging.getLogger("trainlib")


# It is given the split, the purpose and the epoch of a pass, the items of its first step, and a
# function that reads those again from a copy of the stream.
FirstItems = Callable[[str, str, int, list[Any], Callable[[], list[Any]]], None]


class _Position(NamedTuple):
    """A place from which a training pass can be read on."""

    epoch: int
    step: int
    state: Any  # The dataset's.
    generators: dict[str, Any] | None = None  # The states of its own. Older checkpoints have none.


@dataclass(eq=False, repr=False, kw_only=True)
class StreamLoader(Loader):
    """What `build_loader` returns for an iterable dataset. An epoch is one pass. Save it too.

    A `datasets` stream with enough shards is divided among the processes, for training. Any other
    stream is read whole by each process, which collates only its own share of it.
    """

    on_first_items: FirstItems | None = None

    def __post_init__(self) -> None:
        self.steps_per_epoch = self.sampler.steps or None
        is_shared = self.sampler.processes > 1 and is_datasets_stream(self.dataset)
        if is_shared and is_split_by_node(self.dataset):
            raise UserError(
                f"The '{self.name}' stream is split among the processes already, and each would "
                "use only a part of its part. Remove the call of split_dataset_by_node."
            )
        self.is_divided = is_shared and self._can_divide()
        # A shuffle buffer's contents are not in the state: a jump would lose those samples.
        loses_samples = is_datasets_stream(self.dataset) and has_shuffle_buffer(self.dataset)
        self._can_jump = hasattr(self.dataset, "load_state_dict") and not loses_samples
        self._beginning = None
        if self.max_samples and self._can_jump:  # A pass that is cut short leaves it midway.
            self._beginning, self._can_jump = copy.deepcopy(self.dataset.state_dict()), False
        sampler = self.sampler
        division = [sampler.processes, sampler.micro_batch_size] if self.is_divided else []
        self._own_layout = [sampler.batch_size, *division]
        self._layout = self._own_layout  # That of the pass under way, which a resume goes on with.
        self._position: _Position | None = None

    def _can_divide(self) -> bool:
        sampler, shards = self.sampler, self.dataset.num_shards
        # With drop_last, the pass would end as soon as one process had read all of its shards.
        if self.max_samples or sampler.drop_last or sampler.micro_batches < sampler.processes:
            return False
        is_even_enough = shards % sampler.processes == 0 or shards > 4 * sampler.processes
        # Divided, `skip` and `take` would pick other samples, and mix up training and validation.
        return is_even_enough and not skips_or_takes(self.dataset)

    def _batches(self, epoch: int, start: int, purpose: str, salt: str) -> Iterator[GlobalBatch]:
        """Each pass has a seed of its own, so it needs no salt."""
        seed, training = derive_seed(self.seed, f"{purpose}/{epoch}"), purpose == "train"
        if training:
            if start:
                self._check_layout()
            else:
                self._layout, self._position = self._own_layout, None
        steps, ahead = read_twice(self._steps(seed, epoch, start, purpose))
        fetched = self._fetch(None, (batch for batch, _ in ahead), seed, training)
        for batch, position in steps:
            fill(batch, fetched, self.sampler.processes)
            if training:
                self._position = position
            yield batch

    def _steps(
        self, seed: int, epoch: int, start: int, purpose: str
    ) -> Iterator[tuple[GlobalBatch, _Position | None]]:
        """The batches, with lists of samples as their data, and where to read on after each."""
        training, sampler = purpose == "train", self.sampler
        is_divided = training and len(self._layout) > 1
        fewest = sampler.batch_size if sampler.drop_last and not is_divided else 1
        reads = self.read_steps(epoch, start, purpose, is_divided)
        for step, samples, position in reads:
            counts = gather(len(samples)) if is_divided else [len(samples)]
            if sum(counts) < fewest:
                if not step:
                    raise UserError("The stream is empty, or with drop_last shorter than a batch.")
                if training and self.steps_per_epoch not in (None, step):
                    raise self._wrong_length("fewer")
                return
            # It looks ahead, since the epoch is over and saved before the next batch is asked for.
            is_last = training and step + 1 >= (self.steps_per_epoch or math.inf)
            if is_last and (step + 1 > sampler.steps or len(next(reads)[1]) >= fewest):
                raise self._wrong_length("more")
            first = step * sampler.micro_batches
            if is_divided:
                micro_batches = self._cut_own(samples, counts, first)
            else:
                micro_batches = sampler.share_of(samples, self.rank, first, training=training)
            yield GlobalBatch(micro_batches, sum(counts), first, seed), position
            if is_last:
                return

    def _wrong_length(self, amount: str) -> UserError:
        return UserError(
            f"The '{self.name}' stream has {amount} samples than the {len(self.dataset):,} that "
            "its __len__ gives, and the epochs were planned by that. Correct __len__, or remove it "
            "and set train.max_steps."
        )

    def read_steps(
        self, epoch: int, start: int, purpose: str, is_divided: bool
    ) -> Iterator[tuple[int, list[Any], _Position | None]]:
        """Each step from `start` on, with its samples. After the stream's end, it has none."""
        dataset, wanted, reader = self.dataset, self.sampler.batch_size, "read/0"
        if is_divided:
            dataset = dataset.shard(self.sampler.processes, self.rank, contiguous=False)
            wanted, reader = _shares(*self._layout)[self.rank], f"read/{self.rank}"
        read_epoch = 0 if self.max_samples else epoch  # The first few samples stay the same.
        seed = derive_seed(self.seed, f"{purpose}/{read_epoch}")

        can_jump = purpose == "train" and self._can_jump
        position = self._position if can_jump else None
        if not (position and position.epoch == epoch and position.step <= start):
            position = None
        first = position.step if position else 0
        if first < start:
            log.info(f"Reading {start - first:,} of the stream's batches again, to pass over them.")

        # Its own generators are seeded only once, since it may seed them itself for a pass.
        private = PrivateGenerators(dataset)
        with private.kept():
            private.seed(derive_seed(seed, reader))
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(read_epoch)
            if (state := position.state if position else self._beginning) is not None:
                dataset.load_state_dict(copy.deepcopy(state))
            seed_generators(derive_seed(seed, reader, -1))
            source = islice(dataset, self.max_samples)
            states = (position and position.generators) or private.states()
        watched = random, np.random, torch.default_generator, *private.found.values()
        for step in count(first):
            with private.kept():
                private.set_states(states)
                seed_generators(derive_seed(seed, reader, step))
                # From its state, `datasets` makes some rows anew, and those would draw otherwise.
                before = states_of(*watched) if can_jump and is_datasets_stream(dataset) else None
                samples, states = list(islice(source, wanted)), private.states()
                can_jump = can_jump and (before is None or states_of(*watched) == before)
                if can_jump:
                    state = copy.deepcopy(dataset.state_dict())
                    position = _Position(epoch, step + 1, state, states)
            if step == 0 and self.on_first_items:
                read_again = partial(self._read_first_items, epoch, purpose)
                # No two processes read the same shards, so for those it takes the whole stream's.
                items = read_again() if is_divided else samples
                self.on_first_items(self.name, purpose, read_epoch, items, read_again)
            if step >= start:
                yield step, samples, position

    def _read_first_items(self, epoch: int, purpose: str) -> list[Any]:
        twin = replace(self, dataset=copy.deepcopy(self.dataset), on_first_items=None)
        return next(twin.read_steps(epoch, 0, purpose, is_divided=False))[1]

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

    def _check_layout(self) -> None:
        """A pass can go on only if each reader takes as many samples for a step as before."""
        batch_size, *division = self._layout
        now = [self.sampler.processes, self.sampler.micro_batch_size] if division else []
        if _shares(batch_size, *division) != _shares(self.sampler.batch_size, *now):
            then = " on {} processes, with micro_batch_size {}".format(*division) if now else ""
            raise UserError(
                f"This pass over the stream began with batch_size {batch_size}{then}, and would "
                "now repeat or miss samples. Resume it that way, or take only its weights with "
                "init_from. A checkpoint from the end of a pass can be resumed in any way."
            )

    def state_dict(self) -> dict[str, Any]:
        """Call it on all processes."""
        positions = gather(self._position) if len(self._layout) > 1 else [self._position]
        return super().state_dict() | {"layout": self._layout, "positions": positions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._layout, positions = state.get("layout", self._layout), state.get("positions", [None])
        readers = self._layout[1] if len(self._layout) > 1 else 1
        position = positions[self.rank % readers] if len(positions) == readers else None
        self._position = _Position(*position) if position and position[2] is not None else None


def _shares(batch_size: int, processes: int = 1, micro_batch_size: int = 1) -> list[int]:
    """How many samples of a full step each reader of the stream takes."""
    sampler = BatchSampler(0, batch_size, micro_batch_size, processes)
    cuts = sampler.cut(list(range(batch_size)), training=False)
    return [sum(map(len, cuts[rank::processes])) for rank in range(processes)]
