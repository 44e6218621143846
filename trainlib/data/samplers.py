"""A user's sampler: its draws under our seeds, and the state that it keeps between epochs."""

from collections.abc import Iterator
from copy import copy, deepcopy
from dataclasses import dataclass
from itertools import chain, count, islice
from numbers import Number
from typing import Any

import numpy as np
import torch

from trainlib.data.generators import PrivateGenerators
from trainlib.seeding import seed_generators

State = dict[tuple[int, str], Any]  # By a sampler's number and the name of its attribute.


@dataclass
class SeededOrder:
    """A batch sampler that draws the same on every process and in every launch."""

    sampler: Any
    seed: int

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("sampler"), name)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        """Read one batch at a time, since the sampler may follow the training.

        Its own generators are seeded only once, since it may seed them itself for a pass.
        """
        private = PrivateGenerators(self.sampler)
        with private.kept():
            private.seed(self.seed)
            states = private.states()
        source = chain(self.sampler)  # Its `__iter__` is called at the first read, under our seed.
        for seed in count(self.seed):
            seed_generators(seed % 2**32)
            with private.kept():
                private.set_states(states)
                batches = list(islice(source, 1))
                states = private.states()
            if not batches:
                return
            yield copy(batches[0])  # It may reuse its list.


def read_state(samplers: list[Any], dataset: Any) -> State:
    """Copies of the attributes that a checkpoint can hold."""
    return {
        (number, name): deepcopy(value)
        for number, sampler in enumerate(samplers)
        for name, value in getattr(sampler, "__dict__", {}).items()
        if value is not dataset
        and _is_plain(value)
        and not (name == "epoch" and hasattr(sampler, "set_epoch"))
    }


def write_state(samplers: list[Any], state: State) -> None:
    for (number, name), value in state.items():
        if not is_same(value, getattr(samplers[number], name, None)):
            setattr(samplers[number], name, deepcopy(value))


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return is_array or isinstance(value, int | Number | str | torch.Tensor | None)


def is_same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return list(a) == list(b) and all(map(is_same, a.values(), b.values()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    if isinstance(a, np.ndarray | torch.Tensor):
        return a.shape == b.shape and bool((a == b).all())
    return bool(a == b)
