"""The random generators that the data keeps for itself, which the global seeds do not reach."""

import inspect
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from trainlib.data.attributes import GENERATORS, members
from trainlib.seeding import derive_seed

_MOST_VALUES = 20_000  # The search ends there, since a dataset may hold a large graph of objects.


class PrivateGenerators:
    """Those that these datasets or functions refer to, each under the path that leads to it."""

    def __init__(self, *owners: Any) -> None:
        self.found = find_generators(*owners)
        # Generators that are in the same state stay alike, as for an image and its mask.
        first: dict[bytes, str] = {}
        self._purposes = {n: first.setdefault(states_of(g), n) for n, g in self.found.items()}

    def seed(self, seed: int) -> None:
        for name, generator in self.found.items():
            own = derive_seed(0, self._purposes[name], seed)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(own)
            else:
                generator.seed(own)

    def states(self) -> dict[str, Any]:
        return {name: state_accessors(generator)[0]() for name, generator in self.found.items()}

    def set_states(self, states: dict[str, Any]) -> None:
        for name in states.keys() & self.found.keys():
            state_accessors(self.found[name])[1](states[name])

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Whatever is drawn or seeded inside leaves no trace, just as if a worker had done it."""
        states = self.states()
        try:
            yield
        finally:
            self.set_states(states)


def find_generators(*owners: Any) -> dict[str, Any]:
    found, seen = {}, set()
    queue = [(str(number), owner) for number, owner in enumerate(owners)]
    for path, value in queue:
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            found[path] = value
        elif len(queue) < _MOST_VALUES:
            for place, (key, part) in enumerate(_parts(value).items()):
                if id(part) not in seen and not isinstance(part, str | int | float | None):
                    seen.add(id(part))
                    queue.append((f"{path}.{key if isinstance(key, str) else place}", part))
    return found


def _parts(value: Any) -> dict[Any, Any]:
    """What a value holds and, for code that is not a library's, the globals that it names."""
    parts: dict[Any, Any]
    if inspect.isfunction(value):
        parts = {"defaults": value.__defaults__, "keywords": value.__kwdefaults__}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # A variable that has no value yet.
                parts[name] = cell.cell_contents
        names = _names_in(value.__code__) if _is_users(value.__module__) else []
        parts |= {name: value.__globals__.get(name) for name in names}
        modules = [m for m in parts.values() if inspect.ismodule(m) and _is_users(m.__name__)]
        return parts | {f"{m.__name__}.{n}": vars(m).get(n) for m in modules for n in names}
    if isinstance(value, type):
        return {**vars(value), "bases": value.__bases__} if _is_users(value.__module__) else {}
    if isinstance(value, ConcatDataset):
        return dict(enumerate(value.datasets))
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if inspect.isroutine(value):
        return {name: getattr(value, name, None) for name in ("__self__", "__func__")}
    parts = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    parts |= {**members(value), "class": type(value)}
    if str(type(value).__module__).startswith("datasets."):  # Its own decide orders and splits.
        return {key: part for key, part in parts.items() if not isinstance(part, GENERATORS)}
    return parts


def _is_users(module: str) -> bool:
    """Whether it is neither Python's own, nor in site-packages or dist-packages."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return str(module).split(".")[0] not in sys.stdlib_module_names and "-packages" not in file


def _names_in(code: CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def states_of(*generators: Any) -> bytes:
    """It changes whenever one of them is drawn from."""
    states = [state_accessors(generator)[0]() for generator in generators]
    return pickle.dumps([state.numpy() if torch.is_tensor(state) else state for state in states])


def state_accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """The functions that get and set its state."""
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return generator.get_state, generator.set_state
