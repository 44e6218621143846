"""Find the random generators that a dataset keeps for itself, which no seed of ours reaches."""

import logging
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from trainlib.data.attributes import GENERATORS, digest, dotted, walk
from trainlib.data.nests import map_nest
from trainlib.errors import name_some

log = logging.getLogger("trainlib")


def find_generators(dataset: Any, collate_fn: Any) -> dict[str, Any]:
    """By name, the random generators that these keep for themselves."""
    code = getattr(type(dataset), "__getitem__", None)
    roots = {"__getitem__": code, "dataset": dataset, "collate": collate_fn}
    found: dict[int, tuple[str, Any]] = {}
    for path, value in walk(roots, depth=5):
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            found.setdefault(id(value), (dotted(path), value))
    return dict(found.values())


def generators_in_use(generators: dict[str, Any], fetch: Callable[[], Any]) -> list[str]:
    """Those that make two fetches under the same seed differ. They are left as they were."""

    def fetch_digest() -> str:
        leaves: list[Any] = []
        map_nest(leaves.append, fetch())
        return digest(*(leaf for leaf in leaves if isinstance(leaf, Tensor | np.ndarray)))

    states = {name: _accessors(generator)[0]() for name, generator in generators.items()}
    before = {name: digest(generator) for name, generator in generators.items()}
    differ = fetch_digest() != fetch_digest()
    moved = [name for name, generator in generators.items() if digest(generator) != before[name]]
    for name in moved:
        _accessors(generators[name])[1](states[name])
    return moved if differ else []


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """The functions that get and set its state."""
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return generator.get_state, generator.set_state


def warn_of_generators(names: list[str]) -> None:
    if names:
        log.warning(
            f"The data is drawn with a private generator ({name_some(names, 3)}). Each worker and "
            "process gets a copy and repeats the others' draws, and a resumed run would differ. "
            "Use the global generators, or seed it for each sample from random.getrandbits(32): "
            "for albumentations, with transform.set_random_seed(random.getrandbits(32))."
        )
