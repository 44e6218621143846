"""Work with a model that FSDP2 may have sharded, so that each process holds a part of it.

A shard is a `DTensor`. Every function here also takes an ordinary model or tensor.
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.distributed.processes import is_main


def is_sharded(model: nn.Module) -> bool:
    """Return whether `shard_model` has sharded the model."""
    return "_fsdp_root" in vars(model)


def bind(function: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    """Return `partial(function, model)`, which also gathers a sharded model's parameters.

    With a sharded model, all processes must call the result together.
    """
    if is_sharded(model):
        # FSDP gathers only during a forward pass. The root module's calls `function(model, ...)`.
        return partial(vars(model)["_fsdp_root"], function)
    return partial(function, model)


def is_shard(value: object) -> bool:
    """Return whether the value is a `DTensor`."""
    # The module is slow to import, and no `DTensor` can exist until something else has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return type(value) is not Tensor and isinstance(value, getattr(module, "DTensor", ()))


def local_tensor(value: Any) -> Any:
    """Return this process's part of a shard, in the same memory, and anything else as it is."""
    if not is_shard(value):
        return value
    with torch.no_grad():
        return value.to_local()


def full_tensor(value: Any) -> Any:
    """Return all processes' parts of a shard, joined, and anything else as it is."""
    return value.full_tensor() if is_shard(value) else value


def shard_like(value: Any, template: Any) -> Any:
    """Shard a tensor that every process has whole in the same way as `template`.

    Unless `template` is a shard of the same shape, the value is returned as it is.
    """
    if not is_shard(template) or getattr(value, "shape", None) != template.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, template.device_mesh, template.placements, src_data_rank=None)


def gather_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state dict with its shards joined on the CPU of process 0, and {} on the others.

    Call it on all processes.
    """
    gathered = {}
    for key, value in state.items():
        joined = full_tensor(value)
        if is_main():
            gathered[key] = joined.cpu() if is_shard(value) else value
    return gathered
