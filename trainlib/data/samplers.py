"""A user's sampler: its draws under our seeds, and the state that it keeps between epochs."""

from collections.abc import Iterator
from copy import copy, deepcopy
from dataclasses import dataclass
from itertools import chain, count
from numbers import Number
from typing import Any

import numpy as np
import torch

from trainlib.data.generators import PrivateGenerators
from trainlib.seeding import seed_generators

Attributes = dict[tuple[int, str], Any]  # By a sampler's number and the name of its attribute.


@dataclass
class SeededSampler:
    """Wraps a batch sampler, so that it draws the same on every process and in every launch."""

    sampler: Any
    seed: int

    def __getattr__(self, name: str) -> Any:
        """Return the sampler's attribute, such as the `batch_size` that Accelerate asks for."""
        return getattr(vars(self).get("sampler"), name)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        """Yield each batch's indices. Nothing is read ahead: a sampler may adapt to the training.

        The global generators are seeded anew for each batch. Those that the sampler keeps, such as
        `self.generator`, are seeded only before the first batch: the sampler may then seed them
        itself, and seeding them again would undo that.
        """
        generators = PrivateGenerators(self.sampler)
        states: dict[str, Any] = {}  # Of the sampler's generators, after the previous batch.
        # `chain` delays the sampler's `__iter__`, which may shuffle, until the first seeded read.
        batches = chain(self.sampler)
        for seed in count(self.seed):
            seed_generators(seed % 2**32)
            # Other code may share these generators, so they have our states only during the read.
            with generators.preserved():
                if states:
                    generators.set_states(states)
                else:
                    generators.seed(self.seed)
                try:
                    indices = next(batches)
                except StopIteration:
                    return
                states = generators.states()
            yield copy(indices)  # The sampler may reuse its list.


class SamplerState:
    """Tracks the attributes that samplers change as they run, such as a list shuffled in place.

    A resumed epoch reads the samplers from its start again, so they have to be as they were then.
    """

    def __init__(self, samplers: list[Any], dataset: object) -> None:
        self._samplers = samplers
        self._dataset = dataset
        self._initial = self._read()
        self.at_epoch_start: Attributes = {}  # The `changes()` when the current epoch started.

    def changes(self) -> Attributes:
        """Return the attributes that differ from their initial values. Only these are saved."""
        return {
            key: value
            for key, value in self._read().items()
            if not _is_equal(value, self._initial.get(key))
        }

    def start_epoch(self, epoch: int, *, is_resumed: bool) -> None:
        """Record the state at an epoch's start, or restore it, and call each `set_epoch`."""
        if is_resumed:
            self._write(self._initial | self.at_epoch_start)
        else:
            self.at_epoch_start = self.changes()
        for owner in (*self._samplers, self._dataset):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)

    def load(self, changes: Attributes) -> None:
        """Apply the changes that a checkpoint holds, as the state at the current epoch's start."""
        self.at_epoch_start = changes
        self._write(changes)

    def _read(self) -> Attributes:
        """Return copies of the attributes that a checkpoint can hold."""
        attributes = {}
        for number, sampler in enumerate(self._samplers):
            for name, value in getattr(sampler, "__dict__", {}).items():
                if name == "epoch" and hasattr(sampler, "set_epoch"):
                    continue  # `start_epoch` sets it.
                if value is not self._dataset and _can_be_saved(value):
                    attributes[number, name] = deepcopy(value)
        return attributes

    def _write(self, attributes: Attributes) -> None:
        """Set the attributes that differ. The others may be shared with other objects, and stay."""
        for (number, name), value in attributes.items():
            sampler = self._samplers[number]
            if not _is_equal(value, getattr(sampler, name, None)):
                setattr(sampler, name, deepcopy(value))


def _can_be_saved(value: object) -> bool:
    """Return whether a value is a number, string, None, tensor or array, or a container of them."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return all(map(_can_be_saved, value))
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"  # Boolean, integer, unsigned or float.
    # `int` is a Number too, and is listed first since that check is slow for a long list.
    return isinstance(value, int | Number | str | torch.Tensor | None)


def _is_equal(a: Any, b: Any) -> bool:
    """Return whether two values have the same types and contents, down to their tensors."""
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return list(a) == list(b) and all(map(_is_equal, a.values(), b.values()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_is_equal, a, b))
    if isinstance(a, np.ndarray | torch.Tensor):
        return a.shape == b.shape and bool((a == b).all())
    return bool(a == b)
