"""FSDP2: each process holds a part of every parameter. With one GPU, none of this is used."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.distributed.processes import is_main


def is_sharded(model: nn.Module) -> bool:
    return "_fsdp_root" in vars(model)


def bind(function: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
    """`partial(function, model)`. With a sharded model, all processes must call it together."""
    if is_sharded(model):
        return partial(vars(model)["_fsdp_root"], function)
    return partial(function, model)


def is_shard(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import.
    return type(value) is not Tensor and isinstance(value, getattr(module, "DTensor", ()))


def local_tensor(value: Any) -> Any:
    """This process's part of a shard, in the same memory. Anything else is returned as it is."""
    if not is_shard(value):
        return value
    with torch.no_grad():
        return value.to_local()


def full_tensor(value: Any) -> Any:
    """All processes' parts of a shard, joined. Anything else is returned as it is."""
    return value.full_tensor() if is_shard(value) else value


def shard_like(value: Any, model: Any) -> Any:
    """This process's part of a tensor that every process has whole, if `model` is a shard."""
    if not is_shard(model) or getattr(value, "shape", None) != model.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None)


def gather_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Call it on all processes. Process 0 gets the shards whole, on its host."""
    gathered = {}
    for key, value in state.items():
        joined = full_tensor(value)
        if is_main():
            gathered[key] = joined.cpu() if is_shard(value) else value
    return gathered
