"""Run a model's or a recipe's own `train_step`, on any number of processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainlib.data.batches import GlobalBatch
from trainlib.distributed.backward_sync import syncing_each_backward
from trainlib.distributed.collectives import all_reduce_sum, broadcast_buffers
from trainlib.distributed.gradients import sync_gradients
from trainlib.distributed.unwrapping import parameters_of, unwrap
from trainlib.loop.hooks import Hooks
from trainlib.loop.losses import as_dict, monitors_to_keep, split_scalars
from trainlib.loop.outputs import per_sample
from trainlib.loop.step import clip_gradients

Loss = Tensor | float | None  # What an optimizer's closure returns.
Closure = Callable[[], Loss]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def as_step_fn(own_step: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
    """Return a `step_fn` that calls `own_step(model, batch, optimizer)`.

    `own_step` is written as for one process, and gets the plain model and an ordinary batch. Its
    gradients are averaged over the processes when `backward` returns. Whenever it steps an
    optimizer, they are first averaged again, in case it has set some by hand, shown to the
    "backward:after" hooks, and clipped. So are those that a closure makes within that step.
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
        skip_nonfinite: bool = False,  # Recipe.step_fn has refused True.
    ) -> dict[str, Any]:
        (micro,) = batch.micro_batches
        items = micro.count(count_items)
        result: dict[str, Any] = {"items": items}
        all_items = all_reduce_sum(items)
        if not all_items:
            return result
        batch.items = all_items if count_items else None
        share = items / all_items
        device = accelerator.device
        data = micro.data_on(device)
        model = unwrap(model)
        is_distributed = accelerator.num_processes > 1

        def finish_gradients(stepping: Optimizer) -> None:
            """Sync and clip the gradients of the optimizer that is about to use them."""
            if is_distributed:
                wait_for_the_others()
                sync_gradients(parameters_of(stepping), share=share)
            hooks.fire("backward:after", batch=data)
            norm = clip_gradients(stepping, clip_grad_norm, clip_norm_type)
            if norm is not None:
                result["grad_norm"] = norm

        def run_closure(closure: Closure, stepping: Optimizer) -> Loss:
            """Return the whole batch's loss, so that a line search decides alike everywhere."""
            loss = closure()
            finish_gradients(stepping)
            if not is_distributed or loss is None:
                return loss
            own_loss = float(loss.detach() if isinstance(loss, Tensor) else loss)
            total = all_reduce_sum(own_loss * items if items else 0)  # A filler's may be NaN.
            return torch.tensor(total / all_items, dtype=torch.float64)

        broadcast_buffers(model)
        batch.reseed("forward", device, micro)
        synced = _parameters_to_sync(model, optimizer) if is_distributed else []
        amp = accelerator.native_amp
        with (
            syncing_each_backward(synced, share) as wait_for_the_others,
            _intercepting_steps(finish_gradients, run_closure),
            # Without its cache, since the weights change inside this autocast.
            torch.autocast(device.type, torch.bfloat16 if amp else None, amp, cache_enabled=False),
        ):
            returned = own_step(model, data, optimizer)
        batch.reseed("update", device)

        values = as_dict(returned, "loss")
        if isinstance(values.get("loss"), Tensor):
            values["loss"] = values["loss"].mean()
        scalars, outputs = split_scalars(values)
        if batch.outputs is not None and micro.samples:
            outputs.pop("loss", None)
            batch.outputs[micro.number] = per_sample(outputs, micro.samples)
        return monitors_to_keep(scalars) | result

    return step_fn


@contextmanager
def _intercepting_steps(
    before_step: Callable[[Optimizer], None], run_closure: Callable[[Closure, Optimizer], Loss]
) -> Iterator[None]:
    """Call `before_step` as any optimizer steps, and call its closure through `run_closure`.

    Why the hooks are global: a custom step may step an optimizer that we were never given, such as
    one that the model holds, or the base optimizer in SAM's `second_step`. With hooks on our own
    optimizer alone, that one would silently use gradients that are not clipped, or not synced.
    """
    depth = 0  # An optimizer may step others inside its own step. Only the outermost counts.

    def enter_step(
        optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        nonlocal depth
        depth += 1
        if depth > 1:
            return None
        before_step(optimizer)

        def wrap(argument: Any) -> Any:
            return partial(run_closure, argument, optimizer) if callable(argument) else argument

        if "closure" in kwargs:
            return args, kwargs | {"closure": wrap(kwargs["closure"])}
        return (optimizer, *map(wrap, args[1:])), kwargs

    def leave_step(*_: object) -> None:
        nonlocal depth
        depth -= 1

    with (
        register_optimizer_step_pre_hook(enter_step),
        register_optimizer_step_post_hook(leave_step),
    ):
        yield


def _parameters_to_sync(model: nn.Module, optimizer: Optimizer) -> list[Tensor]:
    """Return each parameter of the model or the optimizer that could get a gradient, once."""
    unique = dict.fromkeys([*model.parameters(), *parameters_of(optimizer)])
    return [each for each in unique if each.is_floating_point() or each.is_complex()]
