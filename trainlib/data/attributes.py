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
MAX_MEMBERS = 64  # A longer list or dict holds samples, and not settings.


@runtime_checkable
class Counters(Protocol):
    """What this package needs of a `Progress`, which it may not import."""

    def counters(self) -> dict[str, Any]: ...


def members(value: object) -> dict[Any, Any]:
    """Return an object's attributes, a short container's entries, or a function's outer variables.

    Modules, classes, tensors, random generators and a `Progress` count as having no members.
    """
    if isinstance(value, list | tuple | dict):
        if len(value) > MAX_MEMBERS:
            return {}
        return value if isinstance(value, dict) else dict(enumerate(value))
    if inspect.isfunction(value):
        with suppress(ValueError):  # Raised if a variable of the closure has no value yet.
            variables = inspect.getclosurevars(value)
            return {**variables.globals, **variables.nonlocals}
    if inspect.ismodule(value) or isinstance(value, (type, Tensor, *GENERATORS)):
        return {}
    if issubclass(type(value), Counters):  # The run saves its Progress itself.
        return {}
    return dict(getattr(value, "__dict__", {}))


def digest(*values: object) -> str:
    """Return one SHA-256 checksum of tensors, and anything picklable."""
    checksum = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            flat = value.detach().to_dense().cpu().contiguous().flatten()
            value = flat.view(torch.uint8).numpy()  # As bytes, since NumPy has no bfloat16.
        checksum.update(pickle.dumps(value))
    return checksum.hexdigest()
