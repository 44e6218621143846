"""`torch.compile`, set up so that a step does not depend on when its process began."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainlib.data.nested import map_nest
from trainlib.errors import UserError, did_you_mean

_MODES_WITH_GRAPHS = ("reduce-overhead", "max-autotune")
_MODES = ("default", *_MODES_WITH_GRAPHS, "max-autotune-no-cudagraphs")


def compile_setting(asked: bool | str, accelerator: Accelerator) -> bool | str:
    """What was asked for, or else what the launcher's --dynamo_backend and --dynamo_mode say."""
    launcher = accelerator.state.dynamo_plugin
    backend: str = launcher.backend.value.lower()
    if asked or backend == "no":
        return asked
    if backend == "inductor" and launcher.mode not in (None, "default"):
        return str(launcher.mode)
    return True if backend == "inductor" else backend


def compiled(
    function: Callable[..., Any], model: nn.Module, setting: bool | str
) -> Callable[..., Any]:
    """A function that runs `model`, compiled. `setting` is True, a mode or a backend."""
    name = "inductor" if setting is True else str(setting)
    known = [*_MODES, *torch.compiler.list_backends(())]
    if name not in known:
        raise UserError(f"Unknown compile backend or mode '{name}'. {did_you_mean(name, known)}")
    options: dict[str, Any] = {"mode" if name in _MODES else "backend": name}
    # By default, torch switches to a graph for all shapes once it has seen a second one. That
    # graph draws and rounds differently, so a resumed run would differ.
    result: Callable[..., Any] = torch.compile(function, dynamic=False, **options)
    return _Replayed(result, model) if name in (*_MODES_WITH_GRAPHS, "cudagraphs") else result


class _Replayed:
    """A CUDA graph writes its results to the same memory at each replay.

    So this returns copies of them, and copies the gradients that an earlier micro-batch has left.
    """

    def __init__(self, function: Callable[..., Any], model: nn.Module) -> None:
        self._function, self._parameters = function, list(model.parameters())
        self._copies: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __call__(self, *arguments: Any) -> Any:
        for parameter in self._parameters:
            if parameter.grad is not None and id(parameter.grad) not in self._copies:
                parameter.grad = copy = parameter.grad.clone()
                self._copies[id(copy)] = copy
        result = self._function(*arguments)
        # The outputs of `transformers` are mappings that refuse to be updated.
        return map_nest(_cloned, dict(result) if isinstance(result, Mapping) else result)


def _cloned(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
