"""The attributes that can be reached from some objects, and which of them have changed."""

import inspect
import random
import re
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from copy import copy
from itertools import chain, compress
from operator import is_not, ne
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.data.attributes import GENERATORS, MOST_MEMBERS, members
from trainlib.internals.layers import module_tables
from trainlib.internals.tensors import times_written
from trainlib.loop.progress import Progress

# Keys and attribute names. A last key of None stands for what a list or an array holds.
Path = tuple[Any, ...]
ABSENT = object()
_DEPTH = 5  # Submodules do not count.
_MUTABLE = (Tensor, np.ndarray, list, set, deque, dict, *GENERATORS)
_PASSED_OVER = (type, Optimizer, Progress, random.SystemRandom)
# Packages whose objects show or record a training, and steer none.
_TOOLS = re.compile(r"_?(io|thread|datetime|logging|tqdm|rich|matplotlib|wandb)\b|.*tensorboard")
_OF_ANY_MODULE = set(vars(nn.Module()))


class Reading(NamedTuple):
    paths: list[Path]
    values: list[Any]
    stamps: list[Any]


class Attributes:
    """`roots` has the objects by name. Under "recipe" are the global variables of that module."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.mutables: dict[Path, Any] = {}
        self._tables: list[tuple[Path, Mapping[Any, Any]]] = []
        self._seen = set(map(id, roots["model"].parameters()))
        self._recipe = roots.get("recipe", {}).get("__name__", "")
        for name, root in roots.items():
            self._add((name,), root, _DEPTH)
        self._views = [table.values() for _, table in self._tables]
        self._sizes: list[int] = []
        self._paths: list[Path] = []

    def _add(self, path: Path, value: Any, depth: int) -> None:
        if id(value) in self._seen or not depth or not self._is_of_interest(path, value):
            return
        self._seen.add(id(value))
        tables: list[Mapping[Any, Any]] = []
        inside = members(value)
        if isinstance(value, nn.Module):
            tables = module_tables(value)
            inside = {k: v for table in tables for k, v in table.items() if k not in _OF_ANY_MODULE}
            inside |= value.named_parameters(recurse=False)
        elif isinstance(value, dict) and (len(value) <= MOST_MEMBERS or path == ("recipe",)):
            tables, inside = [value], {k: v for k, v in value.items() if str(k)[:2] != "__"}
        elif isinstance(value, _MUTABLE):
            self.mutables[*path, None] = value
        elif hasattr(value, "__dict__") and not inspect.isfunction(value):
            tables = [vars(value)]
        self._tables += [(path, table) for table in tables]
        for key, member in inside.items():
            if type(key) in (str, int):
                self._add((*path, key), member, depth - (not isinstance(member, nn.Module)))

    def _is_of_interest(self, path: Path, value: Any) -> bool:
        """Among global variables, other packages' objects count only if they are of a kind
        that holds state or settings.
        """
        kind = value if isinstance(value, type) else type(value)
        if f"{kind.__module__}.".startswith(f"{self._recipe}."):
            return True
        if isinstance(value, _PASSED_OVER) or inspect.ismodule(value) or is_a_tool(value):
            return False
        holds_state = isinstance(value, (*_MUTABLE, Mapping, Namespace, SimpleNamespace))
        holds_state = holds_state or hasattr(kind, "state_dict") or "omegaconf" in kind.__module__
        return holds_state or path[0] != "recipe"

    def read(self, most_bytes: int) -> Reading:
        """A list or an array that is larger than that is known by its length alone.

        This can run twice at each step, so it leaves the loops over all attributes to builtins.
        """
        if (sizes := list(map(len, self._views))) != self._sizes:
            self._sizes = sizes
            self._paths = [
                (*path, key if type(key) in (str, int) else None)
                for path, table in self._tables
                for key in table
            ]
        stamps = [_stamp(value, most_bytes) for value in self.mutables.values()]
        return Reading(self._paths, list(chain.from_iterable(self._views)), stamps)

    def changed(self, before: Reading, after: Reading) -> Iterable[Path]:
        if before.stamps != after.stamps:
            yield from compress(self.mutables, map(ne, before.stamps, after.stamps))
        if before.paths is after.paths:
            yield from compress(after.paths, map(is_not, before.values, after.values))
        else:
            old, new = (dict(zip(each.paths, each.values, strict=True)) for each in (before, after))
            yield from (
                path for path in old | new if old.get(path, ABSENT) is not new.get(path, ABSENT)
            )


def _stamp(value: Any, most_bytes: int) -> Any:
    """Something that changes when the value is changed in place."""
    if isinstance(value, Tensor):
        return times_written(value)
    if isinstance(value, GENERATORS):
        return None
    if _bytes(value) > most_bytes:
        return len(value)
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    return hash(tuple(map(id, value.values() if isinstance(value, dict) else value)))


def _bytes(value: Any) -> int:
    """An entry of a list counts as 64, since it takes about as long to look at."""
    if isinstance(value, Tensor):
        return value.numel() * value.itemsize
    return value.nbytes if isinstance(value, np.ndarray) else 64 * len(value)


def get_attribute(root: Any, path: Path) -> Any:
    for key in path:
        if isinstance(root, dict):
            root = root.get(key, ABSENT)
        elif isinstance(root, list | tuple) or inspect.isfunction(root):
            root = members(root).get(key, ABSENT)
        else:
            root = getattr(root, str(key), ABSENT)
    return root


def set_attribute(root: Any, path: Path, value: Any) -> None:
    """It passes over a path that leads nowhere, as it may once the code has changed."""
    owner, key = get_attribute(root, path[:-1]), path[-1]
    if owner is ABSENT or owner is None:  # A run:before hook may have yet to make it.
        return
    if key is None and isinstance(owner, Tensor | np.ndarray):
        (owner.data if isinstance(owner, Tensor) else owner)[...] = value
    elif key is None:
        owner.clear()
        owner.extend(value) if hasattr(owner, "extend") else owner.update(value)
    elif isinstance(owner, dict) and value is ABSENT:
        owner.pop(key, None)
    elif isinstance(owner, dict | list):
        owner[key] = value
    elif value is ABSENT:
        with suppress(AttributeError):
            delattr(owner, key)
    elif isinstance(owner, nn.Module | Tensor | type):
        setattr(owner, key, value)
    elif hasattr(owner, "__dict__"):
        vars(owner)[key] = value


def remember(roots: Mapping[str, Any], most_bytes: int) -> Callable[[], None]:
    """A function that puts all attributes back, and the contents of those up to that size."""
    attributes = Attributes(roots)
    before = attributes.read(most_bytes)
    values = dict(zip(before.paths, before.values, strict=True))
    for path, value in attributes.mutables.items():
        if not isinstance(value, GENERATORS) and _bytes(value) <= most_bytes:
            values[path] = value.detach().clone() if isinstance(value, Tensor) else copy(value)

    def restore() -> None:
        for path in list(attributes.changed(before, attributes.read(most_bytes))):
            if path in values or path[-1] is not None:
                set_attribute(roots, path, values.get(path, ABSENT))

    return restore


def is_a_tool(value: Any) -> bool:
    return bool(_TOOLS.match(type(value).__module__))


def name_of(path: Path) -> str:
    return ".".join(str(key) for key in path if key is not None)
