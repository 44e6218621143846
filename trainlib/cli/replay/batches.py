"""A batch of any shape: copy it, take one sample out of it, and list what it holds."""

import copy
import dataclasses
import re
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from trainlib.data.nested import is_column
from trainlib.recipe import attributes

_FILE, _NAME = re.compile("file|path", re.I), re.compile(r"name|(^|[._])(id|key)s?$", re.I)


@dataclasses.dataclass
class Seen:
    """A micro-batch of the step, as it reached the loss."""

    number: int
    samples: int
    indices: list[int] | None
    data: Any
    generators: dict[str, Any]  # As its forward pass found them.
    has_run: bool = False


def _map(
    function: Callable[[attributes.Path, Any], Any],
    batch: Any,
    samples: int | None = None,
    path: attributes.Path = (),
    around: tuple[int, ...] = (),
) -> Any:
    """Unlike `map_nest`, it names each leaf, opens objects that have a `to` of their own, and takes
    a list with an entry for each sample, such as a detector's images, for one leaf.
    """

    def visit(key: Any, value: Any) -> Any:
        return _map(function, value, samples, (*path, key), (*around, id(batch)))

    if id(batch) in around:
        return batch
    if isinstance(batch, Mapping):
        result = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        result.update({key: visit(key, batch[key]) for key in list(batch)})
        return result
    if isinstance(batch, tuple) and (fields := getattr(batch, "_fields", None)):
        return type(batch)(*map(visit, fields, batch))
    if isinstance(batch, list | tuple) and not _lists_samples(batch, samples):
        return type(batch)(visit(key, value) for key, value in enumerate(batch))
    if names := _attributes(batch):
        result = copy.copy(batch)
        for name in names:  # Past a frozen dataclass's refusal.
            object.__setattr__(result, name, visit(name, getattr(batch, name)))
        return result
    return function(path, batch)


def _lists_samples(items: list[Any] | tuple[Any, ...], samples: int | None) -> bool:
    """A pair such as (x, y) is no list of two samples, as both of its entries have two rows."""
    are_columns = all(is_column(item) and len(item) == samples for item in items)
    return len(items) == samples and not are_columns


def _attributes(value: Any) -> list[str]:
    if torch.is_tensor(value) or callable(value):
        return []
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    slots = [name for name in getattr(value, "__slots__", ()) if hasattr(value, name)]
    names = [*getattr(value, "__dict__", ()), *slots]
    holds_data = any(is_column(getattr(value, n)) or type(getattr(value, n)) is dict for n in names)
    return names if holds_data and not isinstance(value, PurePath) else []


def copy_batch(batch: Any) -> Any:
    def copy_leaf(_: attributes.Path, leaf: Any) -> Any:
        if torch.is_tensor(leaf):
            return leaf.detach().clone().requires_grad_(leaf.requires_grad)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return _map(copy_leaf, batch)


def one_sample(batch: Any, samples: int, row: int) -> Any:
    """A batch of that sample alone. What has no entry for each sample stays whole."""

    def cut(_: attributes.Path, leaf: Any) -> Any:
        return leaf[row : row + 1] if is_column(leaf) and len(leaf) == samples else leaf

    return copy_batch(_map(cut, batch, samples))


def contents(batch: Any, samples: int | None = None) -> dict[str, Any]:
    """The batch's tensors and plain values, on the host, under dotted names such as "x" or "0"."""
    found = {}

    def note(path: attributes.Path, leaf: Any) -> Any:
        found[attributes.name_of(path) or "batch"] = _plain(leaf)
        return leaf

    _map(note, batch, samples)
    return found


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        leaf = torch.from_numpy(np.array(leaf)) if leaf.dtype.kind in "biuf" else leaf.tolist()
    if torch.is_tensor(leaf):
        return leaf.detach().as_subclass(torch.Tensor).cpu()
    if isinstance(leaf, list | tuple):
        return [_plain(item) for item in leaf]
    if isinstance(leaf, Mapping) or _attributes(leaf):
        return contents(leaf)
    return leaf if type(leaf) in (bool, int, float, type(None)) else str(leaf)


def nonfinite_parts(batch: Any) -> list[str]:
    return [name for name, value in contents(batch).items() if not is_finite(value)]


def is_finite(value: Any) -> bool:
    """True for all that is no tensor of floats."""
    if not torch.is_tensor(value) or not (value.is_floating_point() or value.is_complex()):
        return True
    values = value.detach()
    if values.is_nested or values.layout != torch.strided:
        values = values.coalesce().values() if values.is_sparse else values.values()
    return bool(values.isfinite().all())


def sample_names(columns: dict[str, Any]) -> dict[str, list[str]]:
    """The column of text that tells the samples apart best, as "file" or as "name"."""
    texts = {
        key: column
        for key, column in columns.items()
        if isinstance(column, list) and all(isinstance(entry, str) for entry in column)
    }
    for title, pattern in (("file", _FILE), ("name", _NAME), ("name", re.compile(""))):
        for key in filter(pattern.search, texts):
            return {title: texts[key]}
    return {}
