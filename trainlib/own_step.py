"""Lets a model's or a recipe's own `train_step` take over, on any number of processes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainlib.batches import GlobalBatch, count, to_device
from trainlib.gradients import clip_gradients, with_gradients
from trainlib.hooks import Hooks
from trainlib.losses import split_scalars
from trainlib.processes import gather, share_buffers, total
from trainlib.wrapping import unwrap


def as_step_fn(own_step: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
    """Make a `step_fn` of `own_step(model, batch, optimizer)`, which is written as for one process.

    It gets the plain model and an ordinary batch. Whenever it steps an optimizer, the gradients are
    first averaged over the processes, shown to the "backward:after" hooks, and clipped.
    """

    def step_fn(
        model: nn.Module,
        batch: GlobalBatch,
        optimizer: Optimizer,
        accelerator: Accelerator,
        *,
        hooks: Hooks,
        count_items: Callable[[Any], Any] | None = None,
        clip_grad_norm: float | None = None,
        clip_norm_type: float = 2.0,
        skip_nonfinite: bool = False,  # Recipe.step_fn has refused it.
    ) -> dict[str, Any]:
        (micro,), device = batch.micro_batches, accelerator.device
        result: dict[str, Any] = {"items": count(micro, count_items)}
        if not (items := total(result["items"])):
            return result
        data = to_device(micro.data, device)

        def before_update(stepping: Optimizer, *_: Any) -> None:
            if accelerator.num_processes > 1:
                _average_gradients(stepping, result["items"] / items)
            hooks.fire("backward:after", batch=data)
            if parameters := with_gradients(stepping):
                result["grad_norm"] = clip_gradients(parameters, clip_grad_norm, clip_norm_type)

        share_buffers(model)
        batch.reseed("forward", device, micro)
        amp = accelerator.native_amp  # Uncached, as the weights change inside this autocast.
        with (
            register_optimizer_step_pre_hook(before_update),
            torch.autocast(device.type, torch.bfloat16 if amp else None, amp, cache_enabled=False),
        ):
            returned = own_step(unwrap(model), data, optimizer)
        batch.reseed("update", device)
        values = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        if isinstance(values.get("loss"), torch.Tensor):
            values["loss"] = values["loss"].mean()
        return split_scalars(values)[0] | result

    return step_fn


def _average_gradients(optimizer: Optimizer, share: float) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    used = gather([p.grad is not None and share > 0 for p in parameters])
    for parameter, by_rank in zip(parameters, zip(*used, strict=True), strict=True):
        if not any(by_rank):
            parameter.grad = None
            continue
        mine = by_rank[dist.get_rank()]
        parameter.grad = parameter.grad.mul_(share) if mine else torch.zeros_like(parameter)
        dist.all_reduce(parameter.grad)
