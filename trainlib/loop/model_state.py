"""Put a model back as it was found, after a pass that must leave no trace."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.data.generators import PrivateGenerators
from trainlib.distributed.fsdp import is_shard, local_tensor
from trainlib.distributed.unwrapping import eval_mode, is_large_and_frozen
from trainlib.internals import as_plain_parameters
from trainlib.loop.write_watch import Watched, watching

_ABSENT = object()


class ModelState(ExitStack):
    """What a model's tensors and generators were, for use inside its `with` block.

    `functions` may refer to more generators. A flag or a length often goes with a tensor. So where
    one has changed, the attributes of its module, and of the modules around it, are put back with
    it. Lazy layers are left out, so that a first pass may give them their shapes.
    """

    def __init__(self, model: nn.Module, *functions: Any) -> None:
        super().__init__()
        self._generators = PrivateGenerators(model, *functions)
        self._draws = self._generators.states()
        self._modules: dict[str, _ModuleState] = {}
        self._tensors: dict[int, _TensorState] = {}
        for path, module in model.named_modules():
            own = _own_tensors(module)
            if any(map(nn.parameter.is_lazy, own)):
                continue
            self._modules[path] = _ModuleState(module, own)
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

    def plan_undo(self) -> Callable[[], None]:
        """A function that undoes what has changed by now, and leaves all else as it then is."""
        changed, paths = self.changed_tensors(), set()
        for path, state in self._modules.items():
            before, now = [*map(id, state.tensors)], [*map(id, _own_tensors(state.module))]
            if now != before or not changed.isdisjoint(before):
                parts = path.split(".")
                paths |= {".".join(parts[:depth]) for depth in range(len(parts) + 1)}
        actions = [self._tensors[key].put_back for key in changed]
        for path in paths & self._modules.keys():
            actions += self._modules[path].plan_undo()

        def undo() -> None:
            self._generators.set_states(self._draws)
            for action in actions:
                action()

        return undo

    def restore(self) -> None:
        self.plan_undo()()


class _ModuleState:
    """One module's attributes, and the entries of those that are dicts, as its buffers are."""

    def __init__(self, module: nn.Module, tensors: list[Tensor]) -> None:
        self.module, self.tensors = module, tensors
        tables = [vars(module), *(v for v in vars(module).values() if type(v) is dict)]
        self._tables = [(table, dict(table)) for table in tables]

    def plan_undo(self) -> Iterator[Callable[[], None]]:
        for table, before in self._tables:
            for key in {**before, **table}:
                old, new = before.get(key, _ABSENT), table.get(key, _ABSENT)
                if new is not old:
                    yield partial(_set_back, table, key, old, new)


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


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


def remember_buffers(model: nn.Module) -> Callable[[], None]:
    """For a training pass that must not count: a function that puts the buffers' values back."""
    saved = {name: buffer.clone() for name, buffer in model.named_buffers()}

    @torch.no_grad()
    def restore() -> None:
        for name, buffer in model.named_buffers():
            if name in saved and saved[name].shape == buffer.shape:  # A cache may have grown.
                buffer.copy_(saved[name])

    return restore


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
