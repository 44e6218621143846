"""Find the attributes that can be reached from some objects, and see which of them change.

An attribute is addressed by its path: `("model", "head", "scale")` is `model.head.scale`.
A path that ends in None stands for an object's contents, as opposed to the object:
`model.mask = x` changes `("model", "mask")`, and `model.mask.fill_(1)` changes
`("model", "mask", None)`.
"""

import inspect
import random
import re
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from itertools import chain, compress
from operator import is_not, ne
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.data.attributes import GENERATORS, MAX_MEMBERS, members
from trainlib.internals.layers import module_tables
from trainlib.internals.modules import own_parameters
from trainlib.internals.tensors import version_of
from trainlib.loop.progress import Progress

AttributePath = tuple[Any, ...]  # Attribute names, dict keys and list indices.
UserValue = Any  # Whatever a user's object holds.
ABSENT = object()  # The value of an attribute that does not exist.

_MAX_DEPTH = 5  # Submodules do not count.
_MUTABLE = (Tensor, np.ndarray, list, set, deque, dict, *GENERATORS)
_HOLDS_STATE = (*_MUTABLE, Mapping, Namespace, SimpleNamespace)
_IGNORED = (type, Optimizer, Progress, random.SystemRandom)
_LOGGING_PACKAGES = re.compile(
    r"_?(io|thread|datetime|logging|tqdm|rich|matplotlib|wandb)\b|.*tensorboard"
)
_MODULE_INTERNALS = set(vars(nn.Module()))


class Snapshot(NamedTuple):
    """The attributes at one moment. It refers to their values, and copies nothing."""

    paths: list[AttributePath]
    values: list[UserValue]  # One for each path.
    versions: list[int | None]  # One for each of `Attributes.mutables`: see `_version`.

    def by_path(self) -> dict[AttributePath, UserValue]:
        return dict(zip(self.paths, self.values, strict=True))


class Attributes:
    """Walks some objects once, and can then take and compare snapshots of their attributes.

    Args:
        roots: The objects by name. "model" is required, and "recipe" holds that module's globals.

    Attributes:
        mutables: The tensors, arrays, containers and generators, by the path of their contents.
    """

    def __init__(self, roots: Mapping[str, UserValue]) -> None:
        self.mutables: dict[AttributePath, UserValue] = {}
        # A table is a live dict of entries, such as an object's `__dict__`.
        self._tables: list[tuple[AttributePath, Mapping[Any, UserValue]]] = []
        self._seen = set(map(id, roots["model"].parameters()))
        self._recipe_name = roots.get("recipe", {}).get("__name__", "")
        for name, root in roots.items():
            self._visit((name,), root, _MAX_DEPTH)
        self._views = [table.values() for _, table in self._tables]
        self._sizes: list[int] = []  # Those of the tables when `_paths` was listed.
        self._paths: list[AttributePath] = []

    def _visit(self, path: AttributePath, value: UserValue, depth: int) -> None:
        """Register a value as a table or as a mutable, and visit its members to that depth."""
        if id(value) in self._seen or not depth or not self._is_tracked(path, value):
            return
        self._seen.add(id(value))
        children = {} if isinstance(value, nn.Module) else members(value)
        if isinstance(value, nn.Module):
            for table in module_tables(value):
                self._tables.append((path, table))
                children |= table
            children = {k: v for k, v in children.items() if k not in _MODULE_INTERNALS}
            children |= own_parameters(value)
        elif isinstance(value, dict) and (len(value) <= MAX_MEMBERS or path == ("recipe",)):
            self._tables.append((path, value))
            children = {k: v for k, v in value.items() if not str(k).startswith("__")}
        elif isinstance(value, _MUTABLE):
            self.mutables[*path, None] = value
        elif hasattr(value, "__dict__") and not inspect.isfunction(value):
            self._tables.append((path, vars(value)))
        for key, child in children.items():
            if type(key) in (str, int):
                child_depth = depth if isinstance(child, nn.Module) else depth - 1
                self._visit((*path, key), child, child_depth)

    def _is_tracked(self, path: AttributePath, value: UserValue) -> bool:
        """Return whether a value can hold state that matters to the training."""
        cls = value if isinstance(value, type) else type(value)
        if f"{cls.__module__}.".startswith(f"{self._recipe_name}."):  # The recipe defines it.
            return True
        if isinstance(value, _IGNORED) or inspect.ismodule(value) or is_for_logging(value):
            return False
        # A recipe's globals include all that it imports, so there only some types count.
        return (
            path[0] != "recipe"
            or isinstance(value, _HOLDS_STATE)
            or hasattr(cls, "state_dict")
            or "omegaconf" in cls.__module__
        )

    def read(self, max_bytes: int) -> Snapshot:
        """Take a snapshot. Of a list or an array above `max_bytes`, it has only the length.

        This can run twice at each step, so it leaves the loops over all attributes to builtins.
        """
        sizes = list(map(len, self._views))
        if sizes != self._sizes:
            self._sizes = sizes
            self._paths = [
                (*path, key if type(key) in (str, int) else None)
                for path, table in self._tables
                for key in table
            ]
        values = list(chain.from_iterable(self._views))
        versions = [_version(value, max_bytes) for value in self.mutables.values()]
        return Snapshot(self._paths, values, versions)

    def changed(self, before: Snapshot, after: Snapshot) -> Iterator[AttributePath]:
        """Yield the paths that were modified in place, assigned, added or deleted in between."""
        if before.versions != after.versions:
            yield from compress(self.mutables, map(ne, before.versions, after.versions))
        if before.paths is after.paths:  # Nothing was added or deleted, so the values line up.
            yield from compress(after.paths, map(is_not, before.values, after.values))
            return
        old = before.by_path()
        new = after.by_path()
        for path in old | new:
            if old.get(path, ABSENT) is not new.get(path, ABSENT):
                yield path


def _version(value: UserValue, max_bytes: int) -> int | None:
    """Return a number that changes when the value is modified in place; None for a generator."""
    if isinstance(value, Tensor):
        return version_of(value)
    if isinstance(value, GENERATORS):
        return None
    if _size_in_bytes(value) > max_bytes:
        return len(value)
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    entries = value.values() if isinstance(value, dict) else value
    return hash(tuple(map(id, entries)))


def _size_in_bytes(value: UserValue) -> int:
    """Return a value's size. A list's entry counts as 64 bytes, which take as long to check."""
    if isinstance(value, Tensor):
        return value.numel() * value.itemsize
    return value.nbytes if isinstance(value, np.ndarray) else 64 * len(value)


def is_contents(path: AttributePath) -> bool:
    """Return whether a path stands for an object's contents, and not for the object."""
    return path[-1] is None


def object_path(path: AttributePath) -> AttributePath:
    """Return the path of the object itself, also where `path` stands for its contents."""
    return path[:-1] if is_contents(path) else path


def name_of(path: AttributePath) -> str:
    """Return a path as a dotted name, such as "model.head.scale"."""
    return ".".join(map(str, object_path(path)))


def get_attribute(root: UserValue, path: AttributePath) -> UserValue:
    """Return the value at a path, or ABSENT."""
    value = root
    for key in path:
        if isinstance(value, dict):
            value = value.get(key, ABSENT)
        elif isinstance(value, list | tuple) or inspect.isfunction(value):
            value = members(value).get(key, ABSENT)
        else:
            value = getattr(value, str(key), ABSENT)
    return value


def set_attribute(root: UserValue, path: AttributePath, value: UserValue) -> None:
    """Set the value at a path, or delete it if `value` is ABSENT.

    Nothing happens if its owner does not exist: the code may have changed, or a "run:before" hook
    may have yet to create the owner.
    """
    owner = get_attribute(root, path[:-1])
    key = path[-1]
    if owner is ABSENT or owner is None:
        return
    if key is None:
        replace_contents(owner, value)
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
        owner.__dict__[key] = value  # `setattr` would fail on a frozen dataclass.


def replace_contents(target: UserValue, contents: UserValue) -> None:
    """Overwrite a tensor, an array or a container in place."""
    if isinstance(target, Tensor):
        target.data[...] = contents
    elif isinstance(target, np.ndarray):
        target[...] = contents
    else:
        target.clear()
        fill = target.extend if hasattr(target, "extend") else target.update
        fill(contents)


def remember(roots: Mapping[str, UserValue], max_bytes: int) -> Callable[[], None]:
    """Return a function that restores all attributes, and all contents of up to `max_bytes`."""
    attributes = Attributes(roots)
    before = attributes.read(max_bytes)
    values = before.by_path()
    for path, value in attributes.mutables.items():
        if not isinstance(value, GENERATORS) and _size_in_bytes(value) <= max_bytes:
            values[path] = value.detach().clone() if isinstance(value, Tensor) else copy(value)

    def restore() -> None:
        for path in list(attributes.changed(before, attributes.read(max_bytes))):
            if path in values or not is_contents(path):
                set_attribute(roots, path, values.get(path, ABSENT))

    return restore


def is_for_logging(value: object) -> bool:
    """Return whether a value only shows or records a training, as a file or a progress bar does."""
    return bool(_LOGGING_PACKAGES.match(type(value).__module__))
