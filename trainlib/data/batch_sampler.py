"""Cut an epoch into steps, and a step into micro-batches for the processes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from trainlib.data.batches import GlobalBatch, MicroBatch, ceil_div

Samples = TypeVar("Samples", Tensor, list[Any])


@dataclass(frozen=True)
class BatchSampler:
    """Cuts an epoch into steps, and a step into micro-batches for the processes."""

    size: int  # Samples in an epoch. 0 for a stream.
    batch_size: int
    micro_batch_size: int
    processes: int
    drop_last: bool = False

    @property
    def steps(self) -> int:
        if self.drop_last:
            return self.size // self.batch_size
        return ceil_div(self.size, self.batch_size)

    @property
    def micro_batches(self) -> int:
        """In a full step, on all processes together."""
        return ceil_div(self.batch_size, self.micro_batch_size)

    @property
    def passes(self) -> int:
        """Forward passes of each process in a full step."""
        return ceil_div(self.micro_batches, self.processes)

    def cut(self, samples: Samples, *, training: bool = True) -> list[Samples]:
        """Into micro-batches."""
        size = self.micro_batch_size
        cuts = [samples[i : i + size] for i in range(0, len(samples), size)]
        if training and cuts and len(cuts[-1]) == 1 and len(cuts[0]) > 2:
            # BatchNorm refuses a lone sample, so it borrows one from the micro-batch before it.
            cuts[-2:] = cuts[-2][:-1], samples[-2:]
        return cuts

    def share_of(
        self, samples: Samples, rank: int, first: int, *, training: bool = True
    ) -> list[MicroBatch]:
        """One process's micro-batches of a step, whose first micro-batch has the number `first`.

        The cuts and their numbers do not depend on the number of processes. A process that runs
        short gets the step's first micro-batch as a filler.
        """
        cuts = self.cut(samples, training=training)
        places = range(rank, len(cuts), self.processes)
        own = [MicroBatch(cuts[place], len(cuts[place]), first + place) for place in places]
        if len(own) < ceil_div(len(cuts), self.processes):
            own.append(MicroBatch(cuts[0], 0, first))
        return own

    def index_batches(
        self, order: Tensor, rank: int, epoch: int, start: int, *, training: bool = True
    ) -> Iterator[GlobalBatch]:
        """One process's batches from step `start` of the epoch on, with indices as their data."""
        steps, size, micro_batches = self.steps, self.batch_size, self.micro_batches
        # Views are made faster many at a time, and all at once they could fill the memory.
        stretches = order[start * size : steps * size].split(256 * size) if start < steps else ()
        step_indices = (indices for stretch in stretches for indices in stretch.split(size))
        for step, indices in enumerate(step_indices, start):
            samples, first = indices.numel(), (epoch * steps + step) * micro_batches
            if micro_batches == self.processes == 1:  # The usual case, which small models feel.
                own = [MicroBatch(indices, samples, first)]
            else:
                own = self.share_of(indices, rank, first, training=training)
            yield GlobalBatch(own, samples, first)
