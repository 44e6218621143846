"""Which samples make up each step, and which process gets them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from trainlib.seeding import derive_seed

Samples = TypeVar("Samples", Tensor, list[Any])


class Share(NamedTuple):
    """The samples of one micro-batch."""

    indices: Tensor
    number: int
    is_filler: bool


class Hand(NamedTuple):
    """One process's shares of one step."""

    shares: list[Share]
    samples: int  # On all processes together.
    number: int  # That of the step's first micro-batch.


def epoch_order(size: int, seed: int, epoch: int, shuffle: bool, weights: Tensor | None) -> Tensor:
    """The sample indices of one epoch. With weights, they are drawn with replacement."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "order", epoch))
    if weights is not None:  # torch.multinomial stops at 2**24 samples.
        edges = weights.cumsum(0)
        draws = torch.rand(size, generator=generator, dtype=torch.float64) * edges[-1]
        return torch.searchsorted(edges[:-1], draws, right=True)
    return torch.randperm(size, generator=generator) if shuffle else torch.arange(size)


@dataclass(frozen=True)
class Split:
    """How an epoch is cut into steps, and a step into micro-batches for the processes."""

    size: int
    batch_size: int
    micro_batch_size: int
    processes: int
    drop_last: bool = False

    @property
    def steps(self) -> int:
        return self.size // self.batch_size if self.drop_last else -(-self.size // self.batch_size)

    @property
    def micro_batches(self) -> int:
        """In a full step, on all processes together."""
        return -(-self.batch_size // self.micro_batch_size)

    @property
    def passes(self) -> int:
        """Forward passes of each process in a full step."""
        return -(-self.micro_batches // self.processes)

    def cut(self, samples: Samples, *, training: bool = True) -> list[Samples]:
        """Into micro-batches."""
        size = self.micro_batch_size
        cuts = [samples[i : i + size] for i in range(0, len(samples), size)]
        if training and cuts and len(cuts[-1]) == 1 and len(cuts[0]) > 2:  # BatchNorm refuses one.
            cuts[-2:] = cuts[-2][:-1], samples[-2:]
        return cuts

    def deal(
        self, order: Tensor, rank: int, epoch: int, start: int, *, training: bool = True
    ) -> Iterator[Hand]:
        """One process's hands, from step `start` of the epoch on.

        The cuts and their numbers do not depend on the number of processes. A process that runs
        short gets the step's first micro-batch as a filler.
        """
        steps, size, micro_batches = self.steps, self.batch_size, self.micro_batches
        for step in range(start, steps):
            indices, first = (
                order[step * size : (step + 1) * size],
                (epoch * steps + step) * micro_batches,
            )
            if micro_batches == self.processes == 1:  # The usual case, which small models feel.
                yield Hand([Share(indices, first, False)], indices.numel(), first)
                continue
            cuts = self.cut(indices, training=training)
            places = range(rank, len(cuts) + -len(cuts) % self.processes, self.processes)
            shares = [
                Share(cuts[i], first + i, False) if i < len(cuts) else Share(cuts[0], first, True)
                for i in places
            ]
            yield Hand(shares, len(indices), first)
