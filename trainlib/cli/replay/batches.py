"""A batch of any shape: copy it, take one sample out of it, and list what it holds."""

import copy
import re
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from trainlib.data.nested import attributes_to_visit, is_column, leaves

Keys = tuple[Any, ...]  # The way from a batch to one of its leaves.
# A title for a column of text, and a pattern for its key. The first that matches counts.
_NAME_COLUMNS = (("file", "file|path"), ("name", r"name|(^|[._])(id|key)s?$"), ("name", ""))


def copy_batch(batch: Any) -> Any:
    """Return a batch with its own tensors and arrays, which may be changed in place."""

    def copy_leaf(_: Keys, leaf: Any) -> Any:
        if torch.is_tensor(leaf):
            return leaf.detach().clone().requires_grad_(leaf.requires_grad)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return _map(copy_leaf, batch)


def one_sample(batch: Any, samples: int, row: int) -> Any:
    """Return a batch of that sample alone. What has no entry for each sample stays whole."""

    def cut(_: Keys, leaf: Any) -> Any:
        return leaf[row : row + 1] if is_column(leaf) and len(leaf) == samples else leaf

    return copy_batch(_map(cut, batch, samples))


def flatten_batch(batch: Any, samples: int | None = None) -> dict[str, Any]:
    """Return the batch's tensors and plain values, on the host, under dotted names like "x.0"."""
    found = {}

    def collect(path: Keys, leaf: Any) -> Any:
        found[".".join(map(str, path)) or "batch"] = _plain(leaf)
        return leaf

    _map(collect, batch, samples)
    return found


def is_finite(value: Any) -> bool:
    """True for all that is no tensor of floats."""
    if not torch.is_tensor(value) or not (value.is_floating_point() or value.is_complex()):
        return True
    values = value.detach()
    if values.is_nested or values.layout != torch.strided:
        values = values.coalesce().values() if values.is_sparse else values.values()
    return bool(values.isfinite().all())


def sample_names(columns: dict[str, Any]) -> dict[str, list[str]]:
    """Return the column of text that tells the samples apart best, as "file" or as "name"."""
    texts = {
        key: column
        for key, column in columns.items()
        if isinstance(column, list) and all(isinstance(entry, str) for entry in column)
    }
    for title, pattern in _NAME_COLUMNS:
        for key, column in texts.items():
            if re.search(pattern, key, re.IGNORECASE):
                return {title: column}
    return {}


def tensors_in(nest: Any) -> list[torch.Tensor]:
    """Return the tensors among a nest's leaves."""
    return list(filter(torch.is_tensor, leaves(nest)))


def _map(
    function: Callable[[Keys, Any], Any],
    batch: Any,
    samples: int | None = None,
    path: Keys = (),
    around: tuple[int, ...] = (),
) -> Any:
    """Return a copy of the batch, with `function(path, leaf)` in the place of each leaf.

    Unlike `map_nest`, it names each leaf, opens objects that have a `to` of their own, and takes
    a list with an entry for each sample, such as a detector's images, for one leaf. `around` has
    the ids of the containers that are being visited, since they may refer to each other.
    """

    def visit(key: Any, value: Any) -> Any:
        return _map(function, value, samples, (*path, key), (*around, id(batch)))

    if id(batch) in around:
        return batch
    if isinstance(batch, Mapping):
        result = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        result.update({key: visit(key, batch[key]) for key in list(batch)})
        return result
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*map(visit, batch._fields, batch))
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
    """Return the attributes to visit of an object that holds data, and none for any other value."""
    if torch.is_tensor(value) or callable(value):
        return []
    attributes = getattr(value, "__dict__", {})
    holds_data = any(is_column(each) or type(each) is dict for each in attributes.values())
    return list(attributes) if holds_data else attributes_to_visit(value)


def _plain(leaf: Any) -> Any:
    """Return the leaf as host tensors, numbers and text, which `torch.load` can read safely."""
    if isinstance(leaf, np.ndarray | np.generic):
        leaf = torch.from_numpy(np.array(leaf)) if leaf.dtype.kind in "biuf" else leaf.tolist()
    if torch.is_tensor(leaf):
        return leaf.detach().as_subclass(torch.Tensor).cpu()
    if isinstance(leaf, list | tuple):
        return [_plain(item) for item in leaf]
    if isinstance(leaf, Mapping) or _attributes(leaf):
        return flatten_batch(leaf)
    return leaf if type(leaf) in (bool, int, float, type(None)) else str(leaf)
