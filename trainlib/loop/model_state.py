"""Put a model back as it was found, after a pass that must leave no trace."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.data.generators import PrivateGenerators
from trainlib.distributed.fsdp import is_shard, local_tensor
from trainlib.distributed.unwrapping import eval_mode, is_large_and_frozen
from trainlib.internals.tensors import as_plain_parameters
from trainlib.loop.write_watch import Watched, watching

_ABSENT = object()
_MOST_CARRIED = 2**18  # Values. A larger tensor in an attribute is not copied.


class ModelState(ExitStack):
    """What a model's tensors, attributes and generators were, for use inside its `with` block.

    `functions` may refer to more generators. Lazy layers are left out, so that a first pass may
    give them their shapes.
    """

    def __init__(self, model: nn.Module, *functions: Any) -> None:
        super().__init__()
        self._generators = PrivateGenerators(model, *functions)
        self._draws = self._generators.states()
        self._containers: list[tuple[Any, Any]] = []  # Each with a copy.
        self._tensors: dict[int, _TensorState] = {}
        for module in model.modules():
            own = _own_tensors(module)
            if any(map(nn.parameter.is_lazy, own)):
                continue
            for value in (vars(module), *vars(module).values()):
                if type(value) in (dict, list, deque):  # Its buffers and submodules are in dicts.
                    self._containers.append((value, value.copy()))
            for tensor in own:
                memory = as_plain_parameters(getattr, local_tensor(tensor), "data")
                if type(memory) is Tensor and memory.layout == torch.strided:
                    self._tensors[id(tensor)] = _TensorState(tensor, memory)
        for state in self._tensors.values():
            if type(state.tensor) in (nn.Parameter, Watched) and is_large_and_frozen(state.tensor):
                self.enter_context(watching(state.tensor, state.keep))
            else:
                state.keep()

    def changed_tensors(self) -> set[int]:
        return {key for key, state in self._tensors.items() if state.has_changed()}

    def plan_undo(self, *, keep: Collection[int] = ()) -> Callable[[], None]:
        """Return a function that undoes what has changed by now, except in the tensors to `keep`.

        What is changed after this call stays as it then is.
        """
        actions = [self._tensors[key].put_back for key in self.changed_tensors().difference(keep)]
        for container, before in self._containers:
            if isinstance(container, dict):
                actions += _plan_entries(container, before)
            elif _ids(container) != _ids(before):
                actions.append(partial(_refill, container, before, container.copy()))

        def undo() -> None:
            self._generators.set_states(self._draws)
            for action in actions:
                action()

        return undo

    def restore(self) -> None:
        self.plan_undo()()


def _own_tensors(module: nn.Module) -> list[Tensor]:
    """Return its parameters, its buffers, and the small tensors that it carries in attributes."""
    plain = [v for v in vars(module).values() if type(v) is Tensor and v.numel() <= _MOST_CARRIED]
    return [*module.parameters(recurse=False), *module.buffers(recurse=False), *plain]


def _plan_entries(table: dict[Any, Any], before: dict[Any, Any]) -> Iterator[Callable[[], None]]:
    for key in before | table:
        old, new = before.get(key, _ABSENT), table.get(key, _ABSENT)
        if new is not old:
            yield partial(_set_back, table, key, old, new)


def _ids(items: Iterable[Any]) -> list[int]:
    return list(map(id, items))


def _refill(items: list[Any] | deque[Any], old: Iterable[Any], new: Iterable[Any]) -> None:
    if _ids(items) == _ids(new):  # Otherwise a hook has changed it since, on purpose.
        items.clear()
        items.extend(old)


def _set_back(table: dict[Any, Any], key: Any, old: Any, new: Any) -> None:
    if table.get(key, _ABSENT) is not new:  # A hook has set it since, on purpose.
        return
    if old is _ABSENT:
        del table[key]
    else:
        table[key] = old


@dataclass
class _TensorState:
    tensor: Tensor
    memory: Tensor
    copy: Tensor | None = None

    def keep(self) -> None:
        if self.copy is None:
            home = "cpu" if isinstance(self.tensor, nn.Parameter) else self.memory.device
            self.copy = self.memory.to(home, copy=True)

    def has_changed(self) -> bool:
        if self.copy is None:
            return False
        now = local_tensor(self.tensor).data
        return self._has_moved() or not now.equal(self.copy.to(now.device))

    def _has_moved(self) -> bool:
        """Whether it was resized, or given other memory. FSDP does that to its shards itself."""
        if is_shard(tensor := self.tensor):
            return False
        return (tensor.shape, tensor.data_ptr()) != (self.memory.shape, self.memory.data_ptr())

    def put_back(self) -> None:
        if self._has_moved():
            self.tensor.data = self.memory
        if self.copy is not None and self.has_changed():
            local_tensor(self.tensor).data.copy_(self.copy)


@contextmanager
def read_only_eval(model: nn.Module) -> Iterator[None]:
    """Eval mode, with the weights as they are saved. Afterwards the model is as it was.

    Some layers, such as loralib's, fold their weights together in `eval()`. Saved like that, and
    loaded into a new model, they would be folded twice. Such a model only has its flags set.
    """
    with ModelState(model) as found:
        found.callback(found.restore)
        with eval_mode(model):
            if found.changed_tensors():
                found.restore()
                for module in model.modules():
                    module.training = False
            yield
