"""Refuse to train weights that are stored in fp16.

Small gradients and Adam's moments underflow in fp16. torch's plain Adam then gives NaN, but the
fused one gives finite nonsense.
"""

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainlib.errors import UserError
from trainlib.internals.optimizers import own_step_hooks

_MESSAGE = (
    "Weights that train must not be fp16 (torch.float16), where their updates underflow. Call "
    "model.float() before you build the optimizer, or load the model with dtype=torch.float32. To "
    "compute in half precision, set train.precision to bf16 or fp16. Frozen weights may stay fp16."
)


def refuse_fp16_weights(optimizer: Optimizer) -> None:
    """Raise if all that the optimizer trains is fp16, or later if it would update such a weight.

    Only a gradient shows whether a part of a model trains: a hook may freeze or thaw it, and a
    teacher may run under `no_grad`.
    """
    parameters = _parameters_of(optimizer)
    if {p.dtype for p in parameters if p.requires_grad} == {torch.float16}:
        raise UserError(_MESSAGE)
    has_fp16 = any(p.dtype == torch.float16 for p in parameters)
    if has_fp16 and _check_gradients not in own_step_hooks(optimizer)[0].values():
        optimizer.register_step_pre_hook(_check_gradients)


def _check_gradients(optimizer: Optimizer, *_: object) -> None:
    for parameter in _parameters_of(optimizer):
        if parameter.dtype == torch.float16 and parameter.grad is not None:
            raise UserError(_MESSAGE)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]
