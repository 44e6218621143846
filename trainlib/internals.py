"""All that trainlib uses of other libraries beyond their public interfaces.

They may change any of it without notice, so tests/test_internals.py tries each piece.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from multiprocessing.util import Finalize
from types import FrameType
from typing import Any

import torch
from accelerate.state import AcceleratorState, GradientState
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

# Each tensor's norm, in one kernel. The public `get_total_norm` first sorts the tensors by device
# and type, which costs more than a small model's norm.
foreach_norm = torch._foreach_norm

# The kernels that torch's fused Adam and AdamW end in.
fused_adam, fused_adamw = torch._fused_adam_, torch._fused_adamw_
foreach_add = torch._foreach_add_

# What torch does around each optimizer's step: it calls these hooks, and tells a running profiler.
pre_step_hooks, post_step_hooks = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
is_profiling = torch._C._autograd._profiler_enabled

# Whether the CPU has instructions for bf16. Many with AVX-512 have none, and oneDNN emulates them.
cpu_has_bf16 = torch.cpu._is_avx512_bf16_supported

# Whether two tensors are views of the same memory.
shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]

# What all of torch's batch norms derive from, and so what its conversion replaces.
BatchNorm = _BatchNorm

# The submodule under which `torch.compile` keeps the module that it was given.
COMPILED = "_orig_mod"


def call_after_backward(function: Callable[[], Any]) -> None:
    """From inside a backward pass: call this function as the pass ends, as DDP does its own."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def as_plain_parameters(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call it past the `__torch_function__` of its arguments' classes."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*arguments, **keywords)


def frame_of(thread: int) -> FrameType:
    """Where that thread is, for another thread to see."""
    return sys._current_frames()[thread]


def own_step_hooks(optimizer: torch.optim.Optimizer) -> list[Mapping[int, Any]]:
    """The tables that hold this optimizer's hooks, now and later."""
    return [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]


def start_adam_state(optimizer: torch.optim.Adam, group: dict[str, Any]) -> None:
    """Give moments to those of the group's parameters that have their first gradient."""
    optimizer._init_group(group, [], [], [], [], [], [])


def uncompiled(module: Any) -> nn.Module | None:
    """The module that `torch.compile` has wrapped in this one, if it has."""
    inner: nn.Module | None = getattr(module, "_modules", {}).get(COMPILED)
    return inner


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """A module's own buffers by name, also those that are None."""
    return module._buffers


def module_tables(module: nn.Module) -> list[Mapping[str, Any]]:
    """Where a module keeps its submodules, its buffers and its plain attributes."""
    return [module._modules, module._buffers, vars(module)]


def times_written(tensor: Tensor) -> int:
    """A count that each change in place raises, unless that is made through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def ignored_by_ddp(model: nn.Module) -> list[str]:
    """The names of the parameters and buffers that each process keeps for itself."""
    return list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def have_ddp_ignore(model: nn.Module, names: Iterable[str]) -> None:
    vars(model)["_ddp_params_and_buffers_to_ignore"] = list(names)


def spectral_norms(model: nn.Module) -> list[tuple[Callable[[], object], list[Tensor]]]:
    """For each spectral norm, of torch's two kinds: one power iteration, and its two vectors."""
    found: list[tuple[Callable[[], object], list[Tensor]]] = []
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                vectors = [getattr(module, f"{hook.name}_{letter}") for letter in "uv"]
                found.append((partial(hook.compute_weight, module, True), vectors))
        if isinstance(module, nn.utils.parametrize.ParametrizationList):
            for norm in module:
                if isinstance(norm, _SpectralNorm) and hasattr(norm, "_u"):
                    found.append((partial(_iterate, module, norm), [norm._u, norm._v]))
    return found


def _iterate(parametrizations: nn.Module, norm: nn.Module) -> None:
    was_training, norm.training = norm.training, True
    parametrizations()
    norm.training = was_training


def transformer_layer_classes(model: nn.Module) -> list[str]:
    """The names of the layers that a `transformers` model wants to have sharded as units."""
    return list(getattr(model, "_no_split_modules", None) or ())


def attention_of(config: Any) -> str:
    """The name of the function that a `transformers` model attends with."""
    return str(config._attn_implementation)


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation = name


def end_workers_at_exit(reference: Callable[[], Any]) -> Callable[[], Any]:
    """A function that ends the workers of the DataLoader iterator behind a weak reference.

    It is called when a process ends that multiprocessing has started, where atexit does not run.
    """

    def end_workers(_queues: object) -> None:
        if (iterator := reference()) is not None:
            iterator._shutdown_workers()

    # The queues are held here. Collected in one cycle with the iterator, they would close first,
    # and the workers would never be told to end.
    return Finalize(None, end_workers, (reference()._index_queues,), exitpriority=100)


def accelerate_states() -> list[dict[str, Any]]:
    """Where Accelerate keeps, for the whole process, the precision and the accumulation."""
    return [AcceleratorState._shared_state, GradientState._shared_state]


def has_format(stream: Any) -> bool:
    """Whether `with_format` was called on a `datasets` stream."""
    return bool(stream._formatting)


def is_split_by_node(stream: Any) -> bool:
    """Whether `split_dataset_by_node` has left only a part of a `datasets` stream."""
    return bool(stream._distributed and stream._distributed.world_size > 1)


def skips_or_takes(stream: Any) -> bool:
    """Whether `skip` or `take` is among the stages of a `datasets` stream."""
    return _has_stage(stream, "SkipExamplesIterable", "TakeExamplesIterable")


def has_shuffle_buffer(stream: Any) -> bool:
    """Whether `shuffle` is among the stages of a `datasets` stream."""
    return _has_stage(stream, "BufferShuffledExamplesIterable")


def _has_stage(stream: Any, *class_names: str) -> bool:
    from datasets import iterable_dataset

    # Looked up, and not compared as text: a wrong "no" would lose samples, so a rename must raise.
    classes = tuple(getattr(iterable_dataset, name) for name in class_names)
    pending = [stream._ex_iterable]
    while pending:
        stage = pending.pop()
        if isinstance(stage, classes):
            return True
        if hasattr(stage, "ex_iterable"):
            pending.append(stage.ex_iterable)
        pending += getattr(stage, "ex_iterables", [])
    return False
