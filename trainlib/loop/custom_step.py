"""Lets a model's or a recipe's own `train_step` take over, on any number of processes."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainlib.data.batches import GlobalBatch
from trainlib.distributed.backward_sync import syncing_each_backward
from trainlib.distributed.collectives import all_reduce_sum, broadcast_buffers
from trainlib.distributed.gradients import sync_gradients
from trainlib.distributed.unwrapping import unwrap
from trainlib.loop.hooks import Hooks
from trainlib.loop.losses import as_dict, monitors_to_keep, split_scalars
from trainlib.loop.outputs import per_sample
from trainlib.loop.step import clip_gradients


def as_step_fn(own_step: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
    """Make a `step_fn` of `own_step(model, batch, optimizer)`, which is written as for one process.

    It gets the plain model and an ordinary batch. Its gradients are averaged over the processes
    when `backward` returns. Whenever it steps an optimizer, they are first averaged again, in case
    it has set some by hand, shown to the "backward:after" hooks, and clipped. So are those that a
    closure makes within that step.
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
        result: dict[str, Any] = {"items": micro.count(count_items)}
        if not (all_items := all_reduce_sum(result["items"])):
            return result
        batch.items = all_items if count_items else None
        data = micro.data_on(device)
        plain, share = unwrap(model), result["items"] / all_items
        has_peers = accelerator.num_processes > 1

        depth = 0  # An optimizer may step through others inside it.

        def finish_gradients(stepping: Optimizer) -> None:
            if has_peers:
                wait_for_the_others()
                sync_gradients(_held_by(stepping), share=share)
            hooks.fire("backward:after", batch=data)
            if (norm := clip_gradients(stepping, clip_grad_norm, clip_norm_type)) is not None:
                result["grad_norm"] = norm

        def finishing(closure: Any, stepping: Optimizer) -> Any:
            def finished_closure() -> Any:
                loss = closure()
                finish_gradients(stepping)
                if not has_peers or loss is None:
                    return loss
                own = float(loss.detach() if isinstance(loss, torch.Tensor) else loss)
                mean = all_reduce_sum(own * result["items"] if result["items"] else 0) / all_items
                return torch.tensor(mean, dtype=torch.float64)

            return finished_closure if callable(closure) else closure

        def before_update(stepping: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
            nonlocal depth
            depth += 1
            if depth > 1:
                return None
            finish_gradients(stepping)
            if "closure" in kwargs:
                return args, kwargs | {"closure": finishing(kwargs["closure"], stepping)}
            return (stepping, *(finishing(each, stepping) for each in args[1:])), kwargs

        def after_update(*_: object) -> None:
            nonlocal depth
            depth -= 1

        broadcast_buffers(plain)
        batch.reseed("forward", device, micro)
        amp = accelerator.native_amp  # Uncached, as the weights change inside this autocast.
        synced = dict.fromkeys([*plain.parameters(), *_held_by(optimizer)] if has_peers else ())
        real = [each for each in synced if each.is_floating_point() or each.is_complex()]
        with (
            syncing_each_backward(real, share) as wait_for_the_others,
            register_optimizer_step_pre_hook(before_update),
            register_optimizer_step_post_hook(after_update),
            torch.autocast(device.type, torch.bfloat16 if amp else None, amp, cache_enabled=False),
        ):
            returned = own_step(plain, data, optimizer)
        batch.reseed("update", device)
        if batch.outputs is not None and micro.samples:
            outputs = {k: v for k, v in as_dict(returned, "loss").items() if k != "loss"}
            batch.outputs[micro.number] = per_sample(outputs, micro.samples)
        return _figures(returned) | result

    return step_fn


def _held_by(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _figures(returned: Any) -> dict[str, Any]:
    values = as_dict(returned, "loss")
    if isinstance(values.get("loss"), torch.Tensor):
        values["loss"] = values["loss"].mean()
    return monitors_to_keep(split_scalars(values)[0])
