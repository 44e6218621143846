"""Batches as nests of tensors: visit their leaves, and move them to the device."""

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
    """Apply a function to the leaves of sequences, mappings, and objects that hold tensors.

    A list of strings is a leaf, and so is an object with a `to` of its own. `copies` holds
    the objects met so far, since they may refer to each other.
    """
    copies = {} if copies is None else copies
    if id(nest) in copies:
        return copies[id(nest)]
    visit = partial(map_nest, function, copies=copies)
    if isinstance(nest, MutableMapping):
        result = copy.copy(nest)
        # A dict's values as they are stored: a subclass may decode them when they are read.
        stored = dict.items(nest) if isinstance(nest, dict) else nest.items()
        result.update({key: visit(value) for key, value in stored})
        return result
    if isinstance(nest, Mapping):
        return {key: visit(value) for key, value in nest.items()}
    if isinstance(nest, torch.nn.utils.rnn.PackedSequence):
        return function(nest)  # Its own `to` knows that the batch sizes stay on the host.
    if isinstance(nest, list | tuple | deque) and not all(isinstance(item, str) for item in nest):
        items = [visit(item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    if not hasattr(nest, "to") and (names := _fields(nest)):
        result = copies[id(nest)] = copy.copy(nest)
        for name in names:  # Past a frozen dataclass's refusal.
            object.__setattr__(result, name, visit(getattr(nest, name)))
        return result
    return function(nest)


def _fields(value: Any) -> list[str]:
    if callable(value):  # Code, and not data.
        return []
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    attributes = getattr(value, "__dict__", {})
    holds_tensors = any(isinstance(each, torch.Tensor) for each in attributes.values())
    return list(attributes) if holds_tensors or isinstance(value, SimpleNamespace) else []


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_nest(note, nest)
    return found


def copy_nest(nest: Any) -> Any:
    """A batch that can be changed in place, and leaves this one as it is."""
    return map_nest(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else copy.copy(leaf), nest)


def is_column(leaf: Any) -> bool:
    """Whether it can have an entry for each sample."""
    return isinstance(leaf, list | tuple) or getattr(leaf, "ndim", 0) > 0


def count_rows(batch: Any) -> int:
    """The length of its first column, which is taken for the number of its samples."""
    return next((len(leaf) for leaf in leaves(batch) if is_column(leaf)), 1)


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch on the device, with its keys, dtypes and strings unchanged.

    On MPS, which has no float64, that type becomes float32.
    """

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return send(leaf, device)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_nest(move, batch)
