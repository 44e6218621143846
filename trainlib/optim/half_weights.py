"""Refuse to train weights that are stored in fp16.

Small gradients and Adam's moments underflow in fp16. torch's plain Adam then gives NaN, but the
fused one gives finite nonsense.
"""

import torch
from torch.optim import Optimizer

from trainlib.distributed.unwrapping import parameters_of
from trainlib.errors import UserError

_MESSAGE = (
    "Weights that train must not be fp16 (torch.float16), where their updates underflow. Call "
    "model.float() before you build the optimizer, or load the model with dtype=torch.float32. To "
    "compute in half precision, set train.precision to bf16 or fp16. Frozen weights may stay fp16."
)


def refuse_fp16_weights(optimizer: Optimizer) -> None:
    """Raise now if all trainable weights are fp16, or else before a step would update one.

    Only a gradient shows whether a part of a model trains: a hook may freeze or thaw it, and a
    teacher may run under `no_grad`.
    """
    parameters = parameters_of(optimizer)
    if {p.dtype for p in parameters if p.requires_grad} == {torch.float16}:
        raise UserError(_MESSAGE)
    has_fp16 = any(p.dtype == torch.float16 for p in parameters)
    # An optimizer that is passed in a list comes here at every step, and needs only one hook.
    if has_fp16 and "fp16_check" not in vars(optimizer):
        vars(optimizer)["fp16_check"] = optimizer.register_step_pre_hook(_refuse_fp16_gradients)


def _refuse_fp16_gradients(optimizer: Optimizer, *_: object) -> None:
    for parameter in parameters_of(optimizer):
        if parameter.dtype == torch.float16 and parameter.grad is not None:
            raise UserError(_MESSAGE)
