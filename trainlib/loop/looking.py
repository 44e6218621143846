"""Put a model back as it was found, after a pass that must leave no trace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.distributed.fsdp import is_shard, local_tensor
from trainlib.distributed.unwrapping import eval_mode
from trainlib.internals import tensor_tables

# A list or a dict may be a cache that the model has emptied on purpose, so those are left alone.
_PLAIN = (Tensor, bool, int, float, str, tuple, type(None))


class ModelState:
    """A copy of the buffers and, on the host, of the parameters.

    It covers each module's plain attributes too, since a flag or a length often goes with a buffer.
    Lazy layers are left out, so that a first pass may give them their shapes.
    """

    def __init__(self, model: nn.Module, *, parameters: bool = True) -> None:
        self._tables: list[tuple[dict[str, Any], dict[str, Any]]] = []
        tensors: dict[int, Tensor] = {}
        for module in model.modules():
            own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
            if not any(map(nn.parameter.is_lazy, own)):
                self._tables += [(t, dict(t)) for t in (vars(module), *tensor_tables(module))]
                tensors |= {id(t): t for t in own if parameters or not isinstance(t, nn.Parameter)}
        self._tensors: list[tuple[Tensor, Tensor, Tensor]] = []
        for tensor in tensors.values():
            memory = local_tensor(tensor).data
            if type(memory) is Tensor and memory.layout == torch.strided:
                home = "cpu" if isinstance(tensor, nn.Parameter) else memory.device
                self._tensors.append((tensor, memory, memory.to(home, copy=True)))

    def changed_tensors(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        return [entry for entry in self._tensors if _has_changed(*entry)]

    def plan_undo(self) -> Callable[[], None]:
        """A function that undoes what has changed by now, and leaves all later changes."""
        actions: list[Callable[[], object]] = []
        for table, before in self._tables:
            actions += [partial(table.pop, key, None) for key in table.keys() - before.keys()]
            for key, value in before.items():
                if isinstance(value, _PLAIN) and (key not in table or table[key] is not value):
                    actions.append(partial(table.update, {key: value}))
        actions += [partial(_put_back, *entry) for entry in self.changed_tensors()]

        def undo() -> None:
            for action in actions:
                action()

        return undo

    def restore(self) -> None:
        self.plan_undo()()


def _has_moved(tensor: Tensor, memory: Tensor) -> bool:
    """Whether it was resized, or given other memory. FSDP does that to its shards itself."""
    if is_shard(tensor):
        return False
    return (tensor.shape, tensor.data_ptr()) != (memory.shape, memory.data_ptr())


def _has_changed(tensor: Tensor, memory: Tensor, copy: Tensor) -> bool:
    if _has_moved(tensor, memory):
        return True
    return not torch.equal(local_tensor(tensor).data.to(copy.device), copy)


def _put_back(tensor: Tensor, memory: Tensor, copy: Tensor) -> None:
    if _has_moved(tensor, memory):
        tensor.data = memory
    if _has_changed(tensor, memory, copy):
        local_tensor(tensor).data.copy_(copy)


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    found = ModelState(model, parameters=False)
    yield
    found.restore()


@contextmanager
def looking_at(model: nn.Module) -> Iterator[None]:
    """Eval mode, with the weights as they are saved. Afterwards the model is as it was.

    Some layers, such as loralib's, fold their weights together in `eval()`. Saved like that, and
    loaded into a new model, they would be folded twice. Such a model only has its flags set.
    """
    found = ModelState(model)
    try:
        with eval_mode(model):
            if found.changed_tensors():
                found.restore()
                for module in model.modules():
                    module.training = False
            yield
    finally:
        found.restore()
