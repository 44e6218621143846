"""Optimizers that compute the loss again within their step, as LBFGS and SAM do."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainlib.arguments import read_signature
from trainlib.distributed.collectives import all_reduce_sum
from trainlib.distributed.fsdp import local_tensor
from trainlib.distributed.unwrapping import parameters_of
from trainlib.internals.optimizers import foreach_norm


@cache
def may_need_closure(step: Callable[..., object]) -> bool:
    """Return whether an optimizer's `step` method should be given a closure.

    torch's optimizers and ours need one only if the parameter has no default. Other libraries'
    often default to None and raise without one, so they get a closure whenever they take one.
    """
    parameter = read_signature(step).parameters.get("closure")
    if parameter is None:
        return False
    has_reliable_default = step.__module__.startswith(("torch.", "trainlib."))
    return parameter.default is parameter.empty or not has_reliable_default


def build_closure(
    optimizer: Optimizer, recompute_gradients: Callable[[], object], read_loss: Callable[[], float]
) -> Callable[[], Tensor]:
    """Build the closure for an optimizer whose gradients have just been computed.

    Most optimizers call their closure first of all, for the gradients that they already have. So
    the first call computes nothing if no process's weights or gradients have changed.
    """
    norms_before = _norms(optimizer)
    is_first_call = True

    def closure() -> Tensor:
        nonlocal is_first_call
        is_up_to_date = is_first_call and torch.equal(norms_before, _norms(optimizer))
        is_first_call = False
        if all_reduce_sum(not is_up_to_date):
            with torch.enable_grad():
                recompute_gradients()
        return torch.tensor(read_loss(), dtype=torch.float64)

    return closure


@torch.no_grad()
def _norms(optimizer: Optimizer) -> Tensor:
    """Return the norm of each trainable weight and dense gradient: a cheap sign of any change."""
    weights = [p for p in parameters_of(optimizer) if p.requires_grad]
    gradients = [p.grad for p in weights if p.grad is not None and not p.grad.is_sparse]
    shards = [local_tensor(tensor) for tensor in weights + gradients]
    tensors = [torch.view_as_real(shard) if shard.is_complex() else shard for shard in shards]
    dtype = torch.float32 if tensors[0].is_mps else torch.float64  # MPS has no float64.
    norms = foreach_norm(tensors, 2, dtype)
    return torch.stack([norm.to(tensors[0].device) for norm in norms])
