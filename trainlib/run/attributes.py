"""The attributes that can be reached from some objects, and which of them have changed."""

import inspect
import logging
import random
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain, compress
from operator import is_not, ne
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.data.attributes import GENERATORS, MOST_MEMBERS, members
from trainlib.internals import module_tables, times_written
from trainlib.loop.progress import Progress

# Keys and attribute names. A last key of None stands for what a list or an array holds.
Path = tuple[Any, ...]
ABSENT = object()
_DEPTH = 5  # Submodules do not count.
_MUTABLE = (Tensor, np.ndarray, list, set, deque, dict, *GENERATORS)
_PASSED_OVER = (Optimizer, Progress, logging.Logger, random.SystemRandom)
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
        """Among global variables, other packages' objects are mostly tools, such as a tracker."""
        kind = value if isinstance(value, type) else type(value)
        if f"{kind.__module__}.".startswith(f"{self._recipe}."):
            return True
        if isinstance(value, (type, *_PASSED_OVER)) or inspect.ismodule(value):
            return False
        holds_state = isinstance(value, (*_MUTABLE, SimpleNamespace)) or hasattr(kind, "state_dict")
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
    if isinstance(value, np.ndarray):
        return value.nbytes <= most_bytes and zlib.crc32(value.tobytes())
    if isinstance(value, GENERATORS):
        return None
    items = value.values() if isinstance(value, dict) else value
    return hash(tuple(map(id, items))) if 64 * len(value) <= most_bytes else len(value)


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
    if owner is ABSENT:
        return
    if key is None and isinstance(owner, Tensor | np.ndarray):
        (owner.data if isinstance(owner, Tensor) else owner)[...] = value
    elif key is None:
        owner.clear()
        owner.extend(value) if hasattr(owner, "extend") else owner.update(value)
    elif isinstance(owner, nn.Module | Tensor | type):
        setattr(owner, key, None if value is ABSENT else value)
    elif value is ABSENT:
        (owner if isinstance(owner, dict) else vars(owner)).pop(key, None)
    else:
        (owner if isinstance(owner, dict | list) else vars(owner))[key] = value


def name_of(path: Path) -> str:
    return ".".join(str(key) for key in path if key is not None)
