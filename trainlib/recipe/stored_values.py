"""Turn an attribute's value into something that a checkpoint can hold without pickle, and back."""

import inspect
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from copy import copy
from enum import Enum
from functools import partial

import torch
from torch import Tensor, nn

from trainlib.checkpoint.encoding import split_state
from trainlib.data.attributes import digest
from trainlib.errors import UserError
from trainlib.recipe.attributes import UserValue, replace_contents

SCALARS = (bool, int, float, str, type(None))
_PLAIN_CONTAINERS = (dict, OrderedDict, Counter, list, tuple, torch.Size)
_MAX_TENSORS = 1000


def to_state(value: UserValue, initial: UserValue) -> UserValue:
    """Return the plain data from which `from_state` rebuilds a value, or else the value itself.

    No class is stored. So an enum, a named tuple or an object can be rebuilt only if it has the
    class of `initial`, the value that the attribute has in a new launch.
    """
    if type(value) is not type(initial) or type(value) in (*SCALARS, *_PLAIN_CONTAINERS):
        return value
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple | deque):
        return list(value)
    if inspect.isroutine(value) or isinstance(value, nn.Module | Tensor | type | partial):
        return value
    return dict(getattr(value, "__dict__", {})) or value


def from_state(state: UserValue, initial: UserValue) -> UserValue:
    """Return a new object of the class of `initial`, filled with what `to_state` returned."""
    if isinstance(initial, Enum):
        return type(initial)[state]
    if isinstance(initial, tuple):
        return type(initial)(*state)
    rebuilt = copy(initial)
    container = rebuilt if isinstance(rebuilt, dict | list | deque) else vars(rebuilt)
    replace_contents(container, state)
    return rebuilt


def storable_tensors(value: object) -> list[Tensor] | None:
    """Return the tensors in a value, or None if a checkpoint cannot restore the value exactly."""
    try:
        _, tensors = split_state(value, "")
    except (UserError, RecursionError):
        return None
    if len(tensors) > _MAX_TENSORS or not _has_only_plain_containers(value):
        return None
    return list(tensors.values())


def _has_only_plain_containers(value: object) -> bool:
    """Return False if a value holds a container whose class would be lost, as a defaultdict's."""
    if not isinstance(value, Mapping | list | tuple):
        return True
    entries = value.values() if isinstance(value, Mapping) else value
    return type(value) in _PLAIN_CONTAINERS and all(map(_has_only_plain_containers, entries))


def repr_digest(value: object) -> str:
    """Return a checksum of a value's `repr`, which is the same in any process."""
    without_addresses = re.sub(r" at 0x\w+", "", repr(value))
    return digest(without_addresses)[:16]
