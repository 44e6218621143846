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
from trainlib.distributed.unwrapping import eval_mode
from trainlib.internals.tensors import call_without_subclasses
from trainlib.loop.write_watch import Watched, watching

_ABSENT = object()  # Stands for the value of a key that a dict lacks.
_MAX_ATTRIBUTE_NUMEL = 2**18  # A larger tensor in a plain attribute is not copied.
_MIN_WATCHED_BYTES = 2**16  # A smaller frozen weight is simply copied.


class ModelState(ExitStack):
    """A snapshot of a model's tensors, attributes and private random generators.

    Use it in a `with` block. Leaving the block restores nothing: call `restore` for that. Large
    frozen weights are copied only just before a write, which is noticed only until the block ends.
    Lazy layers are left out, so that a first pass may give them their shapes.

    Args:
        model: The plain model.
        *functions: Functions, such as the loss, that may refer to further generators.
    """

    def __init__(self, model: nn.Module, *functions: object) -> None:
        super().__init__()
        self._generators = PrivateGenerators(model, *functions)
        self._generator_states = self._generators.states()
        self._containers: list[tuple[Any, Any]] = []  # Each dict, list or deque, with its copy.
        self._tensors: dict[int, _TensorState] = {}  # By id, since weights may be tied.
        for module in model.modules():
            tensors = _own_tensors(module)
            if any(map(nn.parameter.is_lazy, tensors)):
                continue
            for value in (vars(module), *vars(module).values()):
                if type(value) in (dict, list, deque):  # Its buffers and submodules are in dicts.
                    self._containers.append((value, value.copy()))
            for tensor in tensors:
                # This is `.data`, taken so that an outer snapshot does not count it as a write.
                memory = call_without_subclasses(getattr, local_tensor(tensor), "data")
                if type(memory) is Tensor and memory.layout == torch.strided:
                    self._tensors[id(tensor)] = _TensorState(tensor, memory)
        for state in self._tensors.values():
            if _is_large_and_frozen(state.tensor):
                self.enter_context(watching(state.tensor, state.back_up))
            else:
                state.back_up()

    def changed_tensors(self) -> set[int]:
        """Return the ids of the tensors that differ from the snapshot."""
        return {key for key, state in self._tensors.items() if state.has_changed()}

    def plan_undo(self, *, keep: Collection[int] = ()) -> Callable[[], None]:
        """Return a function that undoes what has changed by now, except in the tensors to `keep`.

        It leaves alone an attribute that is set after this call, and a tensor that first changes
        after it. So a hook that runs in between can change the model on purpose.
        """
        actions = [self._tensors[key].restore for key in self.changed_tensors().difference(keep)]
        for container, before in self._containers:
            if isinstance(container, dict):
                for key in before | container:
                    old = before.get(key, _ABSENT)
                    new = container.get(key, _ABSENT)
                    if new is not old:
                        actions.append(partial(_restore_entry, container, key, old, new))
            elif _ids(container) != _ids(before):
                actions.append(partial(_restore_items, container, before, container.copy()))

        def undo() -> None:
            self._generators.set_states(self._generator_states)
            for action in actions:
                action()

        return undo

    def restore(self) -> None:
        """Put the model back as it was at the snapshot."""
        self.plan_undo()()


def _own_tensors(module: nn.Module) -> list[Tensor]:
    """Return a module's parameters, buffers and small tensor attributes, without its children's."""
    attributes = [
        value
        for value in vars(module).values()
        if type(value) is Tensor and value.numel() <= _MAX_ATTRIBUTE_NUMEL
    ]
    return [*module.parameters(recurse=False), *module.buffers(recurse=False), *attributes]


def _is_large_and_frozen(tensor: Tensor) -> bool:
    """Return whether to put off a weight's copy. In a pretrained base, nearly all are such."""
    can_be_watched = type(tensor) in (nn.Parameter, Watched)
    return can_be_watched and not tensor.requires_grad and tensor.nbytes >= _MIN_WATCHED_BYTES


def _ids(items: Iterable[object]) -> list[int]:
    return list(map(id, items))


def _restore_items(
    items: list[object] | deque[object], old: Iterable[object], new: Iterable[object]
) -> None:
    """Give a list or a deque its `old` items again, if it still holds the `new` ones."""
    if _ids(items) == _ids(new):
        items.clear()
        items.extend(old)


def _restore_entry(table: dict[object, object], key: object, old: object, new: object) -> None:
    """Give a dict's entry its `old` value again, if it still has the `new` one."""
    if table.get(key, _ABSENT) is not new:
        return
    if old is _ABSENT:
        del table[key]
    else:
        table[key] = old


@dataclass
class _TensorState:
    """What is needed to restore one tensor."""

    tensor: Tensor
    memory: Tensor  # Its `.data` at the snapshot, in case that is replaced.
    backup: Tensor | None = None  # None for a watched weight that nothing has written to.

    def back_up(self) -> None:
        """Copy the values, once. A parameter's go to the CPU, to spare the device's memory."""
        if self.backup is None:
            device = "cpu" if isinstance(self.tensor, nn.Parameter) else self.memory.device
            self.backup = self.memory.to(device, copy=True)

    def has_changed(self) -> bool:
        """Return whether the tensor has other memory or other values than at the snapshot."""
        if self.backup is None:
            return False
        now = local_tensor(self.tensor).data
        return self._has_moved() or not now.equal(self.backup.to(now.device))

    def _has_moved(self) -> bool:
        """Return whether the tensor was resized, or given other memory."""
        tensor = self.tensor
        if is_shard(tensor):  # FSDP moves its shards itself.
            return False
        return tensor.shape != self.memory.shape or tensor.data_ptr() != self.memory.data_ptr()

    def restore(self) -> None:
        """Give the tensor its memory and its values again."""
        if self._has_moved():
            self.tensor.data = self.memory
        if self.backup is not None and self.has_changed():
            local_tensor(self.tensor).data.copy_(self.backup)


@contextmanager
def read_only_eval(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode without changing its weights, and restore it afterwards.

    Some layers, such as loralib's, merge their weights in `eval()`. Saved like that, and loaded
    into a new model, they would be merged twice. Such a model only has its `training` flags set.
    """
    with ModelState(model) as snapshot:
        snapshot.callback(snapshot.restore)
        with eval_mode(model):
            if snapshot.changed_tensors():
                snapshot.restore()
                for module in model.modules():
                    module.training = False
            yield
