"""The step of torch's fused Adam and AdamW, in fewer calls and with the same bits.

At each step, torch marks the step for profilers, and checks and sorts all tensors. For a small
model that takes longer than the update.
"""

from types import MethodType

import torch
from torch import nn
from torch.optim import Adam

from trainlib.internals.adam import (
    foreach_add,
    fused_adam,
    fused_adamw,
    init_adam_state,
    is_profiling,
    post_hook_tables,
    pre_hook_tables,
)
from trainlib.optim.groups import ParamGroup


def install_fast_step(optimizer: Adam, model: nn.Module) -> None:
    """Replace `optimizer.step` by a method that calls the fused kernel directly.

    That method calls the post-hooks as torch does. It falls back to torch's step whenever torch
    would do more: with a closure, a pre-hook, a profiler, an fp16 loss scaler, or a group that was
    added or is no longer fused. A model with several dtypes or devices keeps torch's step, since
    one call of the kernel takes only one kind of tensor.
    """
    tensor_kinds = {(type(p), p.dtype, p.device) for p in model.parameters()}
    if len(tensor_kinds) > 1:
        return
    # The groups' "fused" flags differ from these once a group is added or is no longer fused.
    initial_fused_flags = [True] * len(optimizer.param_groups)
    pre_hooks = pre_hook_tables(optimizer)
    post_hooks = post_hook_tables(optimizer)

    def step(self: Adam, *args: object, **kwargs: object) -> object:
        needs_torchs_step = (
            args
            or kwargs
            or any(pre_hooks)
            or is_profiling()
            or hasattr(self, "found_inf")  # The loss scaler sets it during its step.
            or [group["fused"] for group in self.param_groups] != initial_fused_flags
        )
        if needs_torchs_step:
            return type(self).step(self, *args, **kwargs)
        for group in self.param_groups:
            _update_group(self, group)
        for table in post_hooks:
            for hook in table.values():
                hook(self, (self,), {})
        return None

    vars(optimizer)["step"] = MethodType(step, optimizer)


def _update_group(optimizer: Adam, group: ParamGroup) -> None:
    """Update those parameters of the group that have a gradient, in one call of the kernel."""
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    if not parameters:
        return
    states = [optimizer.state[parameter] for parameter in parameters]
    if not all(states):
        init_adam_state(optimizer, group)
    steps = [state["step"] for state in states]
    kernel = fused_adamw if group["decoupled_weight_decay"] else fused_adam
    beta1, beta2 = group["betas"]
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
            beta1=float(beta1),
            beta2=float(beta2),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )
