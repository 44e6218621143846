"""Find and seed the random generators that the data keeps, such as a dataset's `self.rng`.

The global seeds do not reach them. Each is named by the path that leads to it, such as
"0.transform.rng", and its seed is derived from that name. Checkpoints of streams also store the
names. So a change to how the search names or orders things changes the results of runs.
"""

import inspect
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from trainlib.data.attributes import GENERATORS, members
from trainlib.seeding import derive_seed

_MAX_OBJECTS = 20_000  # The search ends there, since a dataset may hold a large graph of objects.


class PrivateGenerators:
    """The generators that some datasets, functions or models refer to, in `found` by name."""

    def __init__(self, *owners: object) -> None:
        self.found = _find_generators(owners)
        # Generators that are in the same state now must keep drawing alike, as for an image and its
        # mask. So each takes its seed from the name of the first one that has its state.
        first_with_state: dict[bytes, str] = {}
        self._seed_names = {
            name: first_with_state.setdefault(pickled_states(generator), name)
            for name, generator in self.found.items()
        }

    def seed(self, seed: int) -> None:
        """Give each generator a seed of its own, derived from `seed` and its name."""
        for name, generator in self.found.items():
            own_seed = derive_seed(0, self._seed_names[name], seed)
            if isinstance(generator, np.random.Generator):  # It has no method for seeding.
                bits = generator.bit_generator
                bits.state = type(bits)(own_seed).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(own_seed)
            else:
                generator.seed(own_seed)

    def states(self) -> dict[str, Any]:
        """Return each generator's state by its name."""
        return {name: _get_state(generator) for name, generator in self.found.items()}

    def set_states(self, states: dict[str, Any]) -> None:
        """Set the states that `states()` returned. Names that were not found here are ignored."""
        for name in states.keys() & self.found.keys():
            _, set_state = state_accessors(self.found[name])
            set_state(states[name])

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Restore the generators' states on exit, as if a worker had run the block on copies."""
        states = self.states()
        try:
            yield
        finally:
            self.set_states(states)


def _find_generators(owners: tuple[object, ...]) -> dict[str, Any]:
    """Search breadth first from the owners, and return the generators by their paths."""
    found = {}
    seen = set()
    queue = [(str(number), owner) for number, owner in enumerate(owners)]
    for path, value in queue:  # The queue grows while it is read.
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            found[path] = value
        elif len(queue) < _MAX_OBJECTS:
            for index, (key, child) in enumerate(_children(value).items()):
                if id(child) not in seen and not isinstance(child, str | int | float | None):
                    seen.add(id(child))
                    name = key if isinstance(key, str) else index
                    queue.append((f"{path}.{name}", child))
    return found


def _children(value: object) -> dict[Any, Any]:
    """Return, by name, the objects that a value refers to and that may lead to a generator."""
    if inspect.isfunction(value):
        return _children_of_function(value)
    if isinstance(value, type):
        if not _is_user_module(value.__module__):
            return {}
        return {**vars(value), "bases": value.__bases__}
    if isinstance(value, ConcatDataset):  # `members` would skip a long list of datasets.
        return dict(enumerate(value.datasets))
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if inspect.isroutine(value):  # A method, such as `rng.random`.
        return {name: getattr(value, name, None) for name in ("__self__", "__func__")}

    cls = type(value)
    slots = {name: getattr(value, name, None) for name in getattr(cls, "__slots__", ())}
    children = {**slots, **members(value), "class": cls}
    if str(cls.__module__).startswith("datasets."):
        # That library's own generators decide shuffles and splits, which must keep the user's seed.
        return {key: child for key, child in children.items() if not isinstance(child, GENERATORS)}
    return children


def _children_of_function(function: FunctionType) -> dict[str, Any]:
    """Return a function's defaults and closure and, in the user's code, the globals it names."""
    code = function.__code__
    children: dict[str, Any] = {
        "defaults": function.__defaults__,
        "keywords": function.__kwdefaults__,
    }
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Raised if the variable has no value yet.
            children[name] = cell.cell_contents

    names = _names_in(code) if _is_user_module(function.__module__) else []
    for name in names:
        children[name] = function.__globals__.get(name)
    # The function may also reach a generator through another of the user's modules: `utils.rng`.
    for child in list(children.values()):
        if inspect.ismodule(child) and _is_user_module(child.__name__):
            for name in names:
                children[f"{child.__name__}.{name}"] = vars(child).get(name)
    return children


def _is_user_module(name: str) -> bool:
    """Return whether a module is neither Python's own, nor in site-packages or dist-packages."""
    package = str(name).split(".")[0]  # A function's `__module__` can be None.
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return package not in sys.stdlib_module_names and "-packages" not in file


def _names_in(code: CodeType) -> list[str]:
    """Return the global and attribute names that code uses, also in its nested functions."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _names_in(constant)
    return names


def pickled_states(*generators: object) -> bytes:
    """Return the generators' states as bytes, which change whenever one of them is drawn from."""
    states = map(_get_state, generators)
    # Equal tensors do not pickle to equal bytes, and equal arrays do.
    return pickle.dumps([state.numpy() if torch.is_tensor(state) else state for state in states])


def _get_state(generator: object) -> Any:
    get_state, _ = state_accessors(generator)
    return get_state()


def state_accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """Return the two functions that get and set a generator's state.

    The modules `random` and `np.random` count as generators too.
    """
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return generator.get_state, generator.set_state
