"""Put a model back as it was found, after a pass that must leave no trace."""

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from operator import is_
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.data.generators import PrivateGenerators
from trainlib.distributed.fsdp import is_shard, local_tensor
from trainlib.distributed.unwrapping import eval_mode
from trainlib.internals.copy_on_write import is_still_shared, lazy_clone
from trainlib.internals.modules import MEMBER_TABLES, own_buffers, own_parameters
from trainlib.internals.tensors import call_without_subclasses, shares_memory
from trainlib.loop.write_watch import Watched, watching

_ABSENT = object()  # Stands for the value of a key that a dict lacks.
_MAX_ATTRIBUTE_NUMEL = 2**18  # A larger tensor in a plain attribute is not copied.
_MIN_DEFERRED_BYTES = 2**16  # A smaller weight is simply copied.
# The kernels of other layers, such as an LSTM's, ask to write to weights that they only read. torch
# then copies a lazy clone, which is not safe on several threads.
_ONLY_READ = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SCALARS = {bool, int, float, str, NoneType}


class ModelState(ExitStack):
    """A snapshot of a model's tensors, attributes and private random generators.

    Use it in a `with` block, and call `restore` inside it: leaving the block restores nothing.
    Large weights are copied only just before a write: frozen ones anywhere, and on the CPU also
    the common layers'. Lazy layers are left out, so that a first pass may give them their shapes.

    Args:
        model: The plain model.
        *functions: Functions, such as the loss, that may refer to further generators.

    Attributes:
        watches: Close it to stop noticing writes to the large frozen weights.
    """

    def __init__(self, model: nn.Module, *functions: object) -> None:
        super().__init__()
        self.watches = self.enter_context(ExitStack())
        self._containers: list[tuple[Any, Any]] = []  # Each dict, list or deque, with its copy.
        self._tensors: dict[int, _TensorState] = {}  # By id, since weights may be tied.
        self._to_search: dict[int, object] = {}  # What may lead to a generator, by id.
        for module in model.modules():
            self._add_module(module)
        # Two searches, since each gives up after a number of objects.
        searches = PrivateGenerators(*functions), PrivateGenerators(*self._to_search.values())
        self._generators = [(found, found.states()) for found in searches]

    def _add_module(self, module: nn.Module) -> None:
        """Record a module's own tensors and attributes, without its children's.

        This is a validation's fixed cost for each module, so it reads each attribute only once.
        """
        containers = [vars(module)]
        tensors: list[Any] = [*own_parameters(module).values(), *own_buffers(module).values()]
        self._to_search[id(type(module))] = type(module)
        for name, value in vars(module).items():
            kind = type(value)
            # A module has a dozen tables for hooks, nearly all empty.
            if (kind is OrderedDict and not value) or kind in _SCALARS:
                continue
            if kind in (dict, list, deque):  # Its buffers and submodules are in dicts too.
                containers.append(value)
            elif kind is Tensor and value.numel() <= _MAX_ATTRIBUTE_NUMEL:
                tensors.append(value)
            if name not in MEMBER_TABLES:
                self._to_search[id(value)] = value
        if any(map(nn.parameter.is_lazy, tensors)):
            return
        self._containers += [(container, container.copy()) for container in containers]
        for tensor in tensors:
            if tensor is not None and id(tensor) not in self._tensors:
                self._add_tensor(tensor, is_only_read=type(module) in _ONLY_READ)

    def _add_tensor(self, tensor: Tensor, *, is_only_read: bool) -> None:
        """Record a dense tensor, and copy it or arrange for a copy before the first write."""
        # This is `.data`, taken so that an outer snapshot does not count it as a write.
        memory = call_without_subclasses(getattr, local_tensor(tensor), "data")
        if type(memory) is not Tensor or memory.layout != torch.strided:
            return
        state = self._tensors[id(tensor)] = _TensorState(tensor, memory)
        is_large = memory.nbytes >= _MIN_DEFERRED_BYTES
        if is_large and tensor.requires_grad and memory.is_cpu and is_only_read:
            state.backup = lazy_clone(memory)
            self.callback(state.drop_lazy_backup)
        elif is_large and not tensor.requires_grad and type(tensor) in (nn.Parameter, Watched):
            self.watches.enter_context(watching(tensor, state.back_up))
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
            if _holds_the_same(container, before):
                continue
            if isinstance(container, dict):
                for key in before | container:
                    old = before.get(key, _ABSENT)
                    new = container.get(key, _ABSENT)
                    if new is not old:
                        actions.append(partial(_restore_entry, container, key, old, new))
            else:
                actions.append(partial(_restore_items, container, before, container.copy()))

        def undo() -> None:
            for generators, states in self._generators:
                generators.set_states(states)
            for action in actions:
                action()

        return undo

    def restore(self) -> None:
        """Put the model back as it was at the snapshot."""
        self.plan_undo()()


def _holds_the_same(container: Any, other: Any) -> bool:
    """Return whether two dicts, lists or deques hold the very same objects, in the same order."""
    if len(container) != len(other) or not all(map(is_, container, other)):
        return False
    return type(container) is not dict or all(map(is_, container.values(), other.values()))


def _restore_items(
    items: list[object] | deque[object], old: Iterable[object], new: Iterable[object]
) -> None:
    """Give a list or a deque its `old` items again, if it still holds the `new` ones."""
    if _holds_the_same(items, new):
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
            stays = self.memory.is_cpu or not isinstance(self.tensor, nn.Parameter)
            self.backup = self.memory.clone() if stays else self.memory.cpu()

    def drop_lazy_backup(self) -> None:
        """Give the tensor its memory to itself again, or else a later resize of it would fail."""
        self.backup = None
        self.memory.data_ptr()  # This asks to write, and copies nothing now that the clone is gone.

    def has_changed(self) -> bool:
        """Return whether the tensor has other memory or other values than at the snapshot."""
        if self.backup is None:
            return False
        now = local_tensor(self.tensor).data
        if self._has_moved(now):
            return True
        return not (is_still_shared(now, self.backup) or now.equal(self.backup.to(now.device)))

    def _has_moved(self, now: Tensor) -> bool:
        """Return whether the tensor, whose data is `now`, was resized or given other memory."""
        before = self.memory
        is_in_place = shares_memory(now, before) and now.storage_offset() == before.storage_offset()
        # FSDP moves its shards itself.
        return not ((is_in_place and now.shape == before.shape) or is_shard(self.tensor))

    def restore(self) -> None:
        """Give the tensor its memory and its values again."""
        if self._has_moved(local_tensor(self.tensor).data):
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
