"""Look through an object's attributes, for the state that no checkpoint would hold."""

import hashlib
import inspect
import pickle
import random
from contextlib import suppress
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
MOST_MEMBERS = 64  # A longer list or dict holds samples, and not settings.


@runtime_checkable
class Counters(Protocol):
    """What this package needs of a Progress."""

    def counters(self) -> dict[str, Any]: ...


def members(value: Any) -> dict[Any, Any]:
    """An object's attributes, a short container's entries, or what a function refers to."""
    if isinstance(value, list | tuple | dict):
        if len(value) > MOST_MEMBERS:
            return {}
        return value if isinstance(value, dict) else dict(enumerate(value))
    if inspect.isfunction(value):
        with suppress(ValueError):  # A variable that has no value yet.
            found = inspect.getclosurevars(value)
            return {**found.globals, **found.nonlocals}
    if inspect.ismodule(value) or isinstance(value, (type, Tensor, *GENERATORS)):
        return {}
    if issubclass(type(value), Counters):  # A Progress is the run's, and saved by it.
        return {}
    return dict(getattr(value, "__dict__", {}))


def digest(*values: Any) -> str:
    """A checksum of generators' states, tensors, and whatever can be pickled."""
    sha = hashlib.sha256()
    for value in values:
        if isinstance(value, torch.Generator):
            value = value.get_state()
        if isinstance(value, Tensor):
            value = value.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()
        sha.update(pickle.dumps(value))
    return sha.hexdigest()
