"""The step of torch's fused Adam and AdamW, in fewer calls and with the same bits.

At each step, torch marks the step for profilers, and checks and sorts all tensors. For a small
model that takes longer than the update.
"""

from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.optim import Adam

from trainlib.internals.adam import (
    foreach_add,
    fused_adam,
    fused_adamw,
    is_profiling,
    start_adam_state,
)
from trainlib.internals.optimizers import own_step_hooks, post_step_hooks, pre_step_hooks


def shorten_step(optimizer: Adam, model: nn.Module) -> None:
    """Let `optimizer.step()` call the kernel itself, whenever torch would do nothing else."""
    if len({(type(p), p.dtype, p.device) for p in model.parameters()}) > 1:
        return
    as_built = [True] * len(optimizer.param_groups)
    hooks = [pre_step_hooks, *own_step_hooks(optimizer)]

    def step(self: Adam, *arguments: Any, **keywords: Any) -> Any:
        is_watched = any(hooks) or is_profiling()
        is_scaled = hasattr(self, "found_inf")  # fp16's loss scaler sets it for its step.
        has_changed = [group["fused"] for group in self.param_groups] != as_built
        if arguments or keywords or is_watched or is_scaled or has_changed:
            return type(self).step(self, *arguments, **keywords)
        for group in self.param_groups:
            _update(self, group)
        for hook in post_step_hooks.values():  # A run always has one.
            hook(self, (self,), {})
        return None

    vars(optimizer)["step"] = MethodType(step, optimizer)


def _update(optimizer: Adam, group: dict[str, Any]) -> None:
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    if not parameters:
        return
    states = [optimizer.state[parameter] for parameter in parameters]
    if not all(states):
        start_adam_state(optimizer, group)
    steps = [state["step"] for state in states]
    kernel = fused_adamw if group["decoupled_weight_decay"] else fused_adam
    with torch.set_grad_enabled(False):
        foreach_add(steps, 1)
        kernel(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
            steps,
            lr=group["lr"],
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )
