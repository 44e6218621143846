"""A loader for streams: datasets that can only be read from front to back."""

import copy
import logging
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
from trainlib.data.fetching import fill_batch, is_datasets_stream, read_twice
from trainlib.data.generators import PrivateGenerators, pickled_states
from trainlib.data.loader import Loader
from trainlib.distributed.collectives import gather
from trainlib.errors import UserError
from trainlib.internals.streams import has_shuffle_buffer, is_split_by_node, skips_or_takes
from trainlib.seeding import derive_seed, seed_generators

log = logging.getLogger("trainlib")

# A callback for the start of a pass. Its arguments are the split's name, the purpose, the epoch,
# the samples of the first step, and a function that reads those again from a copy of the stream.
FirstItems = Callable[[str, str, int, list[Any], Callable[[], list[Any]]], None]


class _Bookmark(NamedTuple):
    """A point from which a training pass can continue, without reading its earlier samples."""

    epoch: int
    step: int  # The next step to read.
    state: Any  # The dataset's `state_dict()`.
    generators: dict[str, Any] | None = None  # Its generators' states. Older checkpoints have none.


@dataclass(eq=False, repr=False, kw_only=True)
class StreamLoader(Loader):
    """What `build_loader` returns for an iterable dataset. An epoch is one pass. Save it too.

    A `datasets` stream with enough shards is divided among the processes, for training. Any other
    stream is read whole by each process, which collates only its own share of it.

    A resume seeks to a bookmark if the stream's state is complete. Otherwise it reads the pass
    again, and skips the steps that were made.
    """

    on_first_items: FirstItems | None = None

    def __post_init__(self) -> None:
        is_from_datasets = is_datasets_stream(self.dataset)
        self.is_divided = False
        if is_from_datasets and self.sampler.processes > 1:
            if is_split_by_node(self.dataset):
                raise UserError(
                    f"The '{self.name}' stream is split among the processes already, and each "
                    "would use only a part of its part. Remove the call of split_dataset_by_node."
                )
            self.is_divided = self._can_divide()

        # A shuffle buffer's contents are not in the state, so seeking would lose those samples.
        loses_samples = is_from_datasets and has_shuffle_buffer(self.dataset)
        self._can_seek = hasattr(self.dataset, "load_state_dict") and not loses_samples
        self._initial_state = None
        if self.max_samples and self._can_seek:
            # A pass that is cut short leaves the stream midway, so each pass has to rewind it.
            self._initial_state = copy.deepcopy(self.dataset.state_dict())
            self._can_seek = False
        self._bookmark: _Bookmark | None = None

        # The layout of the current training pass, which a resumed pass takes from its checkpoint.
        self._pass_layout = self._layout(self.is_divided)

    def _can_divide(self) -> bool:
        """Return whether each process can read its own shards of a `datasets` stream."""
        sampler = self.sampler
        # With drop_last, the pass would end as soon as one process had read all of its shards.
        if self.max_samples or sampler.drop_last or sampler.micro_batches < sampler.processes:
            return False
        shards = self.dataset.num_shards
        is_even_enough = shards % sampler.processes == 0 or shards > 4 * sampler.processes
        # Divided, `skip` and `take` would pick other samples, and mix up training and validation.
        return is_even_enough and not skips_or_takes(self.dataset)

    def _layout(self, is_divided: bool) -> list[int]:
        """Return the settings that decide how many samples each process reads for a step."""
        sampler = self.sampler
        if is_divided:
            return [sampler.batch_size, sampler.processes, sampler.micro_batch_size]
        return [sampler.batch_size]

    @property
    def _is_pass_divided(self) -> bool:
        return len(self._pass_layout) > 1

    def _batches(self, epoch: int, start: int, purpose: str, salt: str) -> Iterator[GlobalBatch]:
        """Yield the fetched batches. Each pass has a seed of its own, so it needs no salt."""
        training = purpose == "train"
        seed = derive_seed(self.seed, f"{purpose}/{epoch}")
        if training:
            if start:
                self._check_layout()
            else:
                self._pass_layout = self._layout(self.is_divided)
                self._bookmark = None
        steps, ahead = read_twice(self._plan_batches(seed, epoch, start, purpose))
        fetched = self._fetch(None, (batch for batch, _ in ahead), seed, training)
        for batch, bookmark in steps:
            fill_batch(batch, fetched, self.sampler.processes)
            if training:
                self._bookmark = bookmark
            yield batch

    def _plan_batches(
        self, seed: int, epoch: int, start: int, purpose: str
    ) -> Iterator[tuple[GlobalBatch, _Bookmark | None]]:
        """Yield each batch, with uncollated samples as its data, and the bookmark after it."""
        sampler = self.sampler
        training = purpose == "train"
        is_divided = training and self._is_pass_divided
        min_samples = sampler.batch_size if sampler.drop_last and not is_divided else 1
        expected_steps = self.steps_per_epoch if training else None
        reads = self.read_steps(epoch, start, purpose, is_divided)
        for step, samples, bookmark in reads:
            counts = gather(len(samples)) if is_divided else [len(samples)]
            if sum(counts) < min_samples:  # The stream has ended.
                if not step:
                    raise UserError("The stream is empty, or with drop_last shorter than a batch.")
                if expected_steps not in (None, step):
                    raise self._wrong_length("fewer")
                return
            is_last = expected_steps is not None and step + 1 >= expected_steps
            if is_last:
                # Look ahead now: the epoch is over and saved before another batch is asked for.
                _, next_samples, _ = next(reads)
                if step >= sampler.steps or len(next_samples) >= min_samples:
                    raise self._wrong_length("more")
            first_number = step * sampler.micro_batches
            if is_divided:
                micro_batches = self._cut_own_samples(samples, counts, first_number)
            else:
                micro_batches = sampler.micro_batches_for_rank(
                    samples, self.rank, first_number, training=training
                )
            yield GlobalBatch(micro_batches, sum(counts), first_number, seed), bookmark
            if is_last:
                return

    def _wrong_length(self, more_or_fewer: str) -> UserError:
        return UserError(
            f"The '{self.name}' stream has {more_or_fewer} samples than the {len(self.dataset):,} "
            "that its __len__ gives, and the epochs were planned by that. Correct __len__, or "
            "remove it and set train.max_steps."
        )

    def read_steps(
        self, epoch: int, start: int, purpose: str, is_divided: bool
    ) -> Iterator[tuple[int, list[Any], _Bookmark | None]]:
        """Yield each step from `start` on, its samples, and the latest bookmark after it.

        It never ends: after the stream's end, the steps have no samples.
        """
        dataset = self.dataset
        samples_per_step = self.sampler.batch_size
        seed_name = "read/0"
        if is_divided:
            dataset = dataset.shard(self.sampler.processes, self.rank, contiguous=False)
            samples_per_step = _samples_per_reader(*self._pass_layout)[self.rank]
            seed_name = f"read/{self.rank}"
        read_epoch = 0 if self.max_samples else epoch  # `max_samples` are the same in each epoch.
        seed = derive_seed(self.seed, f"{purpose}/{read_epoch}")

        can_seek = purpose == "train" and self._can_seek
        bookmark = self._bookmark
        if not (can_seek and bookmark and bookmark.epoch == epoch and bookmark.step <= start):
            bookmark = None
        origin = bookmark or _Bookmark(epoch, 0, self._initial_state)
        if origin.step < start:
            log.info(
                f"Reading {start - origin.step:,} of the stream's batches again, to skip them."
            )

        # The global generators are seeded for each step. The stream's own are seeded only once, and
        # their states carried from step to step, since it may seed them itself as a pass starts.
        generators = PrivateGenerators(dataset)
        with generators.preserved():
            generators.seed(derive_seed(seed, seed_name))
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(read_epoch)
            if origin.state is not None:
                dataset.load_state_dict(copy.deepcopy(origin.state))
            seed_generators(derive_seed(seed, seed_name, -1))  # For the dataset's `__iter__`.
            source = islice(dataset, self.max_samples)
            states = origin.generators or generators.states()

        # After loading a state, `datasets` computes some earlier rows again, and their random draws
        # would differ. So such a stream gets no more bookmarks once it has drawn a number.
        must_not_draw = is_datasets_stream(dataset)
        watched = (random, np.random, torch.default_generator, *generators.found.values())
        for step in count(origin.step):
            with generators.preserved():
                generators.set_states(states)
                seed_generators(derive_seed(seed, seed_name, step))
                before = pickled_states(*watched) if can_seek and must_not_draw else None
                samples = list(islice(source, samples_per_step))
                states = generators.states()
                if before and pickled_states(*watched) != before:
                    can_seek = False
                if can_seek:
                    state = copy.deepcopy(dataset.state_dict())
                    bookmark = _Bookmark(epoch, step + 1, state, states)
            if step == 0 and self.on_first_items:
                read_again = partial(self._read_first_samples, epoch, purpose)
                # Processes with their own shards would report different samples, so all report
                # the first of the undivided stream.
                first_samples = read_again() if is_divided else samples
                self.on_first_items(self.name, purpose, read_epoch, first_samples, read_again)
            if step >= start:
                yield step, samples, bookmark

    def _read_first_samples(self, epoch: int, purpose: str) -> list[Any]:
        """Return the samples of a pass's first step, read from an undivided copy of the stream."""
        loader = replace(self, dataset=copy.deepcopy(self.dataset), on_first_items=None)
        _, samples, _ = next(loader.read_steps(epoch, 0, purpose, is_divided=False))
        return samples

    def _cut_own_samples(
        self, samples: list[Any], counts: list[int], first_number: int
    ) -> list[MicroBatch]:
        """Cut what this process has read of a divided stream into micro-batches.

        `counts` has the number of samples that each process has read. Fillers are added, so that
        all make equally many passes. If a process has no sample left, it borrows some for them.
        """
        size = self.sampler.micro_batch_size
        slices = self.sampler.cut(samples)
        own = [
            MicroBatch(part, len(part), first_number + self.rank + index * self.sampler.processes)
            for index, part in enumerate(slices)
        ]
        filler = slices[0] if all(counts) else max(gather(samples[:size]), key=len)
        while len(own) < ceil_div(max(counts), size):
            own.append(MicroBatch(filler, 0, first_number))
        return own

    def _check_layout(self) -> None:
        """Refuse to resume a pass unless each process reads as many samples a step as before."""
        layout_now = self._layout(self._is_pass_divided)
        if _samples_per_reader(*self._pass_layout) != _samples_per_reader(*layout_now):
            began_with = "batch_size {}"
            if self._is_pass_divided:
                began_with += " on {} processes, with micro_batch_size {}"
            raise UserError(
                f"This pass over the stream began with {began_with.format(*self._pass_layout)}, "
                "and would now repeat or miss samples. Resume it that way, or take only its "
                "weights with init_from. A checkpoint from the end of a pass can be resumed in any "
                "way."
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the position, the layout and each reader's bookmark. Call it on all processes."""
        bookmarks = gather(self._bookmark) if self._is_pass_divided else [self._bookmark]
        return super().state_dict() | {"layout": self._pass_layout, "positions": bookmarks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the position, the layout and this process's bookmark, if there is one."""
        super().load_state_dict(state)
        self._pass_layout = state.get("layout", self._pass_layout)
        readers = len(_samples_per_reader(*self._pass_layout))
        bookmarks = state.get("positions", [None])
        self._bookmark = None
        if len(bookmarks) == readers and bookmarks[self.rank % readers]:
            bookmark = _Bookmark(*bookmarks[self.rank % readers])
            if bookmark.state is not None:  # Without a state, there is nothing to seek to.
                self._bookmark = bookmark


def _samples_per_reader(
    batch_size: int, processes: int = 1, micro_batch_size: int = 1
) -> list[int]:
    """Return how many samples of a full step each process reads, given a stream's layout."""
    sampler = BatchSampler(0, batch_size, micro_batch_size, processes)
    slices = sampler.cut(list(range(batch_size)), training=False)
    return [sum(map(len, slices[rank::processes])) for rank in range(processes)]
