"""Batches as nested containers of tensors: visit their leaves, and move them to the device."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from trainlib.transfers import send


def map_nest(
    function: Callable[[Any], Any], nest: Any, copies: dict[int, Any] | None = None
) -> Any:
    """Return a copy of `nest` in which each leaf is replaced by `function(leaf)`.

    It looks inside sequences, mappings, dataclasses and other objects that hold tensors. A list of
    strings is a leaf, and so is an object with its own `to` method.

    `copies` is for the recursion. It maps the id of each object visited so far to its copy, since
    objects may refer to each other.
    """
    if type(nest) is torch.Tensor:  # The usual leaf, before the slower checks.
        return function(nest)
    if copies is None:
        copies = {}
    if id(nest) in copies:
        return copies[id(nest)]
    visit = partial(map_nest, function, copies=copies)
    if isinstance(nest, Mapping):
        # A dict's values as they are stored: a subclass may decode them when they are read.
        stored = dict.items(nest) if isinstance(nest, dict) else nest.items()
        # The copy keeps the mapping's type and attributes.
        result = copy.copy(nest) if isinstance(nest, MutableMapping) else {}
        for key, value in stored:  # The outputs of `transformers` refuse `update`.
            result[key] = visit(value)
        return result
    if isinstance(nest, torch.nn.utils.rnn.PackedSequence):
        return function(nest)  # Its own `to` knows that the batch sizes stay on the host.
    if isinstance(nest, list | tuple | deque) and not all(isinstance(item, str) for item in nest):
        items = [visit(item) for item in nest]
        if hasattr(nest, "_fields"):  # A named tuple.
            return type(nest)(*items)
        return type(nest)(items)
    names = [] if hasattr(nest, "to") else attributes_to_visit(nest)
    if not names:
        return function(nest)
    result = copies[id(nest)] = copy.copy(nest)
    for name in names:
        # A frozen dataclass would refuse a plain `setattr`.
        object.__setattr__(result, name, visit(getattr(nest, name)))
    return result


def attributes_to_visit(value: object) -> list[str]:
    """Return the attribute names of an object that holds data, or none if it is a leaf."""
    if callable(value):  # Code, and not data.
        return []
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    attributes = getattr(value, "__dict__", {})
    holds_tensors = any(isinstance(each, torch.Tensor) for each in attributes.values())
    return list(attributes) if holds_tensors or isinstance(value, SimpleNamespace) else []


def leaves(nest: Any) -> list[Any]:
    """Return the leaves of a nest, in the order in which `map_nest` visits them."""
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_nest(collect, nest)
    return found


def copy_nest(nest: Any) -> Any:
    """Return a copy of a batch, whose leaves can be changed in place without changing these."""
    return map_nest(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else copy.copy(leaf), nest)


def is_column(leaf: Any) -> bool:
    """Return whether a leaf can have one entry per sample: a list, a tuple, or an array."""
    return isinstance(leaf, list | tuple) or getattr(leaf, "ndim", 0) > 0


def count_rows(batch: Any) -> int:
    """Return the length of a batch's first column as its number of samples, or 1 without one."""
    for leaf in leaves(batch):
        if is_column(leaf):
            return len(leaf)
    return 1


def to_device(batch: Any, device: torch.device) -> Any:
    """Return the batch on the device, with its keys, dtypes and strings unchanged.

    On MPS, which has no float64, that type becomes float32.
    """

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return send(leaf, device)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_nest(move, batch)
