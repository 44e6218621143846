"""One optimizer step: forward, backward, clip, update."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.optim import Optimizer

from trainlib.batches import GlobalBatch, MicroBatch, as_global_batch, count, to_device
from trainlib.errors import UserError
from trainlib.gradients import clear_gradients, clip_gradients, muting_gradients, with_gradients
from trainlib.hooks import Hooks
from trainlib.losses import split_result
from trainlib.processes import total
from trainlib.sharding import is_sharded
from trainlib.wrapping import unwrap


def train_step(
    model: nn.Module,
    batch: Any,
    optimizer: Optimizer,
    accelerator: Accelerator,
    *,
    compute_loss: Callable[..., Any] | None = None,
    count_items: Callable[[Any], Any] | None = None,
    clip_grad_norm: float | None = None,
    clip_norm_type: float = 2.0,
    skip_nonfinite: bool = False,
    hooks: Hooks | None = None,
) -> dict[str, Any]:
    """Update the model once, with the gradient of the mean loss over the whole global batch.

    The loss is `compute_loss(model, batch)`, or `model(batch)` as after `prepare_model`. Returns
    this process's means of the loss and the monitors, the "items" that they are over, the
    "grad_norm" before clipping and, where updates can be dropped, whether this one was "skipped".
    """
    if accelerator.num_processes > 1 and not (
        hasattr(model, "no_sync") or is_sharded(unwrap(model))
    ):
        raise UserError("On several processes the model must be prepared: see prepare_model.")
    if isinstance(optimizer, AcceleratedOptimizer):  # It is slower, and misses fused fp16 skips.
        optimizer = optimizer.optimizer
    batch, hooks = as_global_batch(batch, accelerator), hooks or _NO_HOOKS
    scaler = accelerator.scaler
    counted = [(micro, count(micro, count_items)) for micro in batch.micro_batches]
    items = batch.samples if count_items is None else total(sum(n for _, n in counted))
    if not items:
        batch.reseed("update", accelerator.device)
        return {"items": 0}
    restore_buffers = _remember_buffers(model) if skip_nonfinite else None

    def backward() -> tuple[dict[str, Any], dict[str, Any]]:
        clear_gradients(optimizer)
        return _accumulate(model, batch, counted, items, accelerator, compute_loss, hooks)

    result, last_pass = backward()
    parameters = with_gradients(optimizer)
    if not parameters:
        warnings.warn(
            "The optimizer's parameters got no gradient, so the update was skipped. "
            "Is the loss detached, or was the optimizer built for another model?",
            stacklevel=2,
        )
        batch.uses += 1
        return result
    if scaler is not None:
        scaler.unscale_(optimizer)
    batch.reseed("update", accelerator.device)
    hooks.fire("backward:after", **last_pass)
    norm = result["grad_norm"] = clip_gradients(parameters, clip_grad_norm, clip_norm_type)

    if restore_buffers and total(not (math.isfinite(result.get("loss", 0)) and norm.isfinite())):
        result["skipped"] = True
        restore_buffers()
    elif scaler is not None:  # It skips an overflow, which is normal as long as the loss is finite.
        result["skipped"] = ~norm.isfinite() & torch.as_tensor(result.get("loss", 0)).isfinite()
        scaler.step(optimizer)
    elif isinstance(optimizer, torch.optim.LBFGS):  # It evaluates the loss several times a step.
        optimizer.step(lambda: total(_weighted_loss(backward()[0])) / items)
    else:
        optimizer.step()
    if scaler is not None:
        scaler.update()
    batch.uses += 1
    return result


_NO_HOOKS = Hooks()


def _accumulate(
    model: nn.Module,
    batch: GlobalBatch,
    counted: list[tuple[MicroBatch, float]],
    items: float,
    accelerator: Accelerator,
    compute_loss: Callable[..., Any] | None,
    hooks: Hooks,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Forward and backward through this process's micro-batches: their means, and the last pass."""
    device, scaler, processes = accelerator.device, accelerator.scaler, accelerator.num_processes
    passes = [entry for entry in counted if entry[1]]
    if processes > 1:  # Collectives need the same number of passes on every process.
        passes += [entry for entry in counted if not entry[1]]
    reports: list[tuple[dict[str, Any], float]] = []
    seen: dict[str, Any] = {}
    for index, (micro, own_items) in enumerate(passes, 1):
        with (
            accelerator.no_sync(model) if index < len(passes) else nullcontext(),
            nullcontext() if own_items else _keeping_buffers(model),
        ):
            batch.reseed("forward", device, micro)
            data = to_device(micro.data, device)
            hooks.fire("forward:before", batch=data)
            with autocast(accelerator):
                returned = compute_loss(model, data) if compute_loss else model(data)
            loss, monitors, outputs = split_result(returned)
            seen = {"batch": data, "loss": loss, "monitors": monitors, "outputs": outputs}
            hooks.fire("forward:after", **seen)
            hooks.fire("backward:before", **seen)
            if loss.requires_grad:
                share = own_items / items * processes  # DDP divides by the number of processes.
                weighted = loss if share == 1 else loss * share
                with nullcontext() if own_items else muting_gradients(loss):
                    (weighted if scaler is None else scaler.scale(weighted)).backward()
        if own_items:
            reports.append(({"loss": loss.detach(), **monitors}, own_items))
    return _means(reports), seen


def autocast(accelerator: Accelerator) -> AbstractContextManager[Any]:
    return accelerator.autocast() if accelerator.native_amp else nullcontext()


def _means(reports: list[tuple[dict[str, Any], float]]) -> dict[str, Any]:
    if len(reports) == 1:
        return {**reports[0][0], "items": reports[0][1]}
    means: dict[str, Any] = {}
    for name in dict.fromkeys(name for values, _ in reports for name in values):
        present = [(values[name], n) for values, n in reports if name in values]
        weight = sum(n for _, n in present)
        means[name] = sum(torch.as_tensor(v).float() * (n / weight) for v, n in present)
    return {**means, "items": sum(n for _, n in reports)}


def _weighted_loss(result: dict[str, Any]) -> float:
    return float(result.get("loss", 0) * result["items"])


def _remember_buffers(model: nn.Module) -> Callable[[], None]:
    """A function that puts BatchNorm's statistics, and all other buffers, back as they are now."""
    saved = {name: buffer.clone() for name, buffer in model.named_buffers()}

    @torch.no_grad()
    def restore() -> None:
        for name, buffer in model.named_buffers():
            if name in saved and saved[name].shape == buffer.shape:  # A cache may have grown.
                buffer.copy_(saved[name])

    return restore


@contextmanager
def _keeping_buffers(model: nn.Module) -> Iterator[None]:
    restore_buffers = _remember_buffers(model)
    yield
    restore_buffers()
