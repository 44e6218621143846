"""`torch.compile`, set up so that a step does not depend on when its process began."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainlib.data.nested import map_nest
from trainlib.errors import UserError, did_you_mean

_CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")
_MODES = ("default", *_CUDA_GRAPH_MODES, "max-autotune-no-cudagraphs")


def compile_setting(asked: bool | str, accelerator: Accelerator) -> bool | str:
    """Return `asked`, or if that is False, the launcher's --dynamo_backend or --dynamo_mode."""
    launcher = accelerator.state.dynamo_plugin
    backend: str = launcher.backend.value.lower()
    if asked or backend == "no":
        return asked
    if backend != "inductor":
        return backend
    return True if launcher.mode in (None, "default") else str(launcher.mode)


def compiled(
    function: Callable[..., Any], model: nn.Module, setting: bool | str
) -> Callable[..., Any]:
    """Compile a function that runs `model`. `setting` is True, a mode or a backend."""
    name = "inductor" if setting is True else str(setting)
    known = [*_MODES, *torch.compiler.list_backends(())]
    if name not in known:
        raise UserError(f"Unknown compile backend or mode '{name}'. {did_you_mean(name, known)}")
    options: dict[str, Any] = {"mode" if name in _MODES else "backend": name}
    # By default, torch switches to a graph for all shapes once it has seen a second one. That
    # graph has other random numbers and rounding, so a resumed run would differ.
    result: Callable[..., Any] = torch.compile(function, dynamic=False, **options)
    if name in (*_CUDA_GRAPH_MODES, "cudagraphs"):
        return _CudaGraphFunction(result, model)
    return result


class _CudaGraphFunction:
    """Wraps a function that replays a CUDA graph, which overwrites the last replay's results.

    A call returns copies of its results. It also first copies the gradients that an earlier
    micro-batch has left in the graph's memory.
    """

    def __init__(self, function: Callable[..., Any], model: nn.Module) -> None:
        self._function = function
        self._parameters = list(model.parameters())
        # The gradients that are copies already, by id.
        self._copies: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __call__(self, *arguments: Any) -> Any:
        for parameter in self._parameters:
            if parameter.grad is not None and id(parameter.grad) not in self._copies:
                parameter.grad = parameter.grad.clone()
                self._copies[id(parameter.grad)] = parameter.grad
        return map_nest(_cloned, self._function(*arguments))


def _cloned(leaf: object) -> object:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
