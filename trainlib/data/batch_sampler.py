"""Cut an epoch into steps, and a step into micro-batches for the processes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from trainlib.data.batches import GlobalBatch, MicroBatch, ceil_div

Samples = TypeVar("Samples", Tensor, list[Any])

# Views of the order are made faster many at a time, but all at once they could fill the memory.
_STEPS_PER_CHUNK = 256


@dataclass(frozen=True)
class BatchSampler:
    """Cuts an epoch into steps, and a step into micro-batches for the processes."""

    size: int  # The samples in an epoch. 0 for a stream that has no length.
    batch_size: int
    micro_batch_size: int
    processes: int
    drop_last: bool = False

    @property
    def steps(self) -> int:
        """The number of steps in an epoch."""
        if self.drop_last:
            return self.size // self.batch_size
        return ceil_div(self.size, self.batch_size)

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches in a full step, on all processes together."""
        return ceil_div(self.batch_size, self.micro_batch_size)

    @property
    def passes(self) -> int:
        """The number of forward passes of each process in a full step."""
        return ceil_div(self.micro_batches, self.processes)

    def cut(self, samples: Samples, *, training: bool = True) -> list[Samples]:
        """Cut a step's samples, or their indices, into slices of the micro-batch size."""
        size = self.micro_batch_size
        slices = [samples[at : at + size] for at in range(0, len(samples), size)]
        if training and slices and len(slices[-1]) == 1 and len(slices[0]) > 2:
            # BatchNorm refuses a single sample, so the last slice takes one from the one before it.
            slices[-2] = slices[-2][:-1]
            slices[-1] = samples[-2:]
        return slices

    def micro_batches_for_rank(
        self, samples: Samples, rank: int, first_number: int, *, training: bool = True
    ) -> list[MicroBatch]:
        """Return one process's micro-batches of a step. The processes take them in turn.

        They are numbered from `first_number` on, and neither they nor their numbers depend on the
        number of processes. A process that runs short gets the step's first one as a filler.
        """
        slices = self.cut(samples, training=training)
        own = [
            MicroBatch(slices[index], len(slices[index]), first_number + index)
            for index in range(rank, len(slices), self.processes)
        ]
        if len(own) < ceil_div(len(slices), self.processes):
            own.append(MicroBatch(slices[0], 0, first_number))
        return own

    def index_batches(
        self, order: Tensor, rank: int, epoch: int, start: int, *, training: bool = True
    ) -> Iterator[GlobalBatch]:
        """Yield one process's batches from the epoch's step `start` on, with indices as data."""
        steps = self.steps
        size = self.batch_size
        micro_batches = self.micro_batches
        order = order[: steps * size]
        for chunk_start in range(start, steps, _STEPS_PER_CHUNK):
            chunk = order[chunk_start * size :][: _STEPS_PER_CHUNK * size]
            for step, indices in enumerate(chunk.split(size), chunk_start):
                samples = indices.numel()
                first_number = (epoch * steps + step) * micro_batches
                if micro_batches == self.processes == 1:  # A fast path, for small models.
                    own = [MicroBatch(indices, samples, first_number)]
                else:
                    own = self.micro_batches_for_rank(
                        indices, rank, first_number, training=training
                    )
                yield GlobalBatch(own, samples, first_number)
