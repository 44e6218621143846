"""State that a user declares by name, in `resumable`'s `state` or a recipe's `build_state`.

Models and optimizers are alike on all processes, and are saved once. Anything else, such as a
recurrent state or an environment, may differ between them, so each process gets its own back.
"""

from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.checkpoint.encoding import decode, signature, split_state
from trainlib.checkpoint.state import state_with_notes
from trainlib.distributed.collectives import gather
from trainlib.distributed.fsdp import is_shard
from trainlib.distributed.processes import rank, world_size
from trainlib.errors import UserError

_BY_PROCESS = "#by_process"


def declared_objects(state: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the objects for a checkpoint, given objects with a `state_dict` and dicts of values.

    A model or an optimizer inside such a dict becomes an object too, named "<dict>.<key>".
    """
    objects = {}
    for name, value in state.items():
        if _is_alike_everywhere(value):
            objects[name] = value
        elif hasattr(value, "state_dict"):
            objects[name] = PerProcess(name, value)
        elif isinstance(value, MutableMapping):
            objects[name] = PerProcess(name, Values(name, value, device))
            objects[name].inner.state_dict()  # What cannot be saved raises now, and not later.
            objects |= {f"{name}.{k}": v for k, v in value.items() if _is_alike_everywhere(v)}
        elif value is not None:
            raise UserError(
                f"'{name}' is a {type(value).__name__}, which has no state_dict. Keep such a value "
                f"in a dict that a resume can fill: declare `values = {{'{name}': ...}}`, and use "
                f"`values['{name}']` wherever you read or set it."
            )
    return objects


def _is_alike_everywhere(value: object) -> bool:
    return isinstance(value, nn.Module | Optimizer)


class PerProcess:
    """Saves each process's state of the object `inner`. If all are equal, it is saved once."""

    def __init__(self, name: str, inner: Any) -> None:
        self._name = name
        self.inner = inner

    def state_dict(self) -> Any:
        state = state_with_notes(self.inner)
        if world_size() == 1:
            return state
        tree, tensors = split_state(state, self._name)
        digest = repr([tree, [signature(t) for t in tensors.values() if not is_shard(t)]])
        if len(set(gather(digest))) == 1:
            return state
        return {_BY_PROCESS: gather(decode(tree, {key: t.cpu() for key, t in tensors.items()}))}

    def load_state_dict(self, state: Any) -> None:
        if isinstance(state, dict) and _BY_PROCESS in state:
            state = state[_BY_PROCESS][rank() % len(state[_BY_PROCESS])]
        self.inner.load_state_dict(state)


class Values:
    """Saves a dict of plain values and of objects with a `state_dict`, and restores it in place.

    A list or a tensor that the dict has held from the start may have other names in the script, so
    it is filled. One that the script has put there since is replaced: filling would overwrite the
    first value, such as an initial hidden state, which the script may need again.
    """

    def __init__(self, name: str, values: MutableMapping[Any, Any], device: torch.device) -> None:
        self._name = name
        self._values = values
        self._first = dict(values)
        self._device = device

    def state_dict(self) -> dict[str, Any]:
        values = {}
        objects = {}
        for key, value in self._values.items():
            first = self._first.get(key)
            if not hasattr(value, "state_dict"):
                values[key] = list(value) if isinstance(value, deque) else value
            elif not hasattr(first, "state_dict"):
                raise UserError(
                    f"{self._name}[{key!r}] has become a {type(value).__name__}, which a resume "
                    "could not build. Put one there from the start, or keep its state_dict."
                )
            elif value is not first or not _is_alike_everywhere(value):
                objects[key] = state_with_notes(value)
        _, tensors = split_state(values, self._name)
        return {
            "values": values,
            "objects": objects,
            "kept": [key for key in values if self._values[key] is self._first.get(key)],
            "removed": [key for key in self._first if key not in self._values],
            "on_device": [key for key, tensor in tensors.items() if not tensor.is_cpu],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        tree, tensors = split_state(state["values"], self._name)
        tensors |= {key: tensors[key].to(self._device) for key in state["on_device"]}
        for key, saved in decode(tree, tensors).items():
            first = self._first.get(key)
            if isinstance(first, deque):
                saved = deque(saved, first.maxlen)
            self._values[key] = _fill(first, saved) if key in state["kept"] else saved
        for key in state["removed"]:
            self._values.pop(key, None)
        for key, saved in state["objects"].items():
            if key in self._values:
                self._values[key].load_state_dict(saved)


def _fill(live: Any, saved: Any) -> Any:
    """Give a container or an array the saved content and return it. Otherwise return `saved`."""
    if isinstance(live, Tensor | np.ndarray) and live.shape == saved.shape:
        with torch.no_grad():
            live[...] = saved
    elif isinstance(live, list | deque):
        live.clear()
        live.extend(saved)
    elif isinstance(live, dict | set):
        live.clear()
        live.update(saved)
    else:
        return saved
    return live
