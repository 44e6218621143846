"""Optimizers that compute the loss again within their step, as LBFGS and SAM do."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainlib.arguments import read_signature
from trainlib.distributed.collectives import all_reduce_sum
from trainlib.distributed.fsdp import local_tensor
from trainlib.internals.optimizers import foreach_norm


@cache
def may_need_closure(step: Callable[..., object]) -> bool:
    """torch's optimizers say so by their signature. Others may default to None and insist."""
    parameter = read_signature(step).parameters.get("closure")
    if parameter is None:
        return False
    is_known = step.__module__.startswith(("torch.", "trainlib."))
    return parameter.default is parameter.empty or not is_known


def build_closure(
    optimizer: Optimizer, compute_again: Callable[[], object], read_loss: Callable[[], float]
) -> Callable[[], Tensor]:
    """A closure for an optimizer whose gradients have just been computed.

    Most optimizers call it first of all, where a plain loop would not have given them one. So a
    first call that finds weights and gradients untouched costs no second pass.
    """
    untouched: Tensor | None = _fingerprint(optimizer)

    def closure() -> Tensor:
        nonlocal untouched
        has_moved = untouched is None or not torch.equal(untouched, _fingerprint(optimizer))
        untouched = None
        if all_reduce_sum(has_moved):
            with torch.enable_grad():
                compute_again()
        return torch.tensor(read_loss(), dtype=torch.float64)

    return closure


@torch.no_grad()
def _fingerprint(optimizer: Optimizer) -> Tensor:
    weights = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    gradients = [p.grad for p in weights if p.grad is not None and not p.grad.is_sparse]
    parts = [local_tensor(tensor) for tensor in (*weights, *gradients)]
    real = [torch.view_as_real(part) if part.is_complex() else part for part in parts]
    precise = torch.float32 if real[0].is_mps else torch.float64  # MPS has no float64.
    return torch.stack([norm.to(real[0].device) for norm in foreach_norm(real, 2, precise)])
