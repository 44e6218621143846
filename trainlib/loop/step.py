"""One optimizer step: the bookkeeping around forward, backward and update."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.data.batches import GlobalBatch, MicroBatch
from trainlib.data.global_batches import as_global_batch
from trainlib.data.nested import copy_nest
from trainlib.distributed.collectives import all_reduce_sum, broadcast_buffers
from trainlib.distributed.gradients import GradientSync
from trainlib.distributed.unwrapping import unwrap
from trainlib.errors import UserError
from trainlib.internals.optimizers import foreach_norm
from trainlib.loop.buffers import remember_buffers
from trainlib.loop.closures import build_closure, may_need_closure
from trainlib.loop.hooks import Hooks
from trainlib.loop.losses import (
    LossModule,
    copied,
    monitors_to_keep,
    muting_gradients,
    split_result,
)
from trainlib.loop.outputs import per_sample
from trainlib.optim.combined import as_one_optimizer
from trainlib.seeding import give_back_after_step

_NO_HOOKS, _NO_CONTEXT = Hooks(), nullcontext()


class JointPasses(Protocol):
    """The passes of one step of a `JointLoss`."""

    def running(self, micro: MicroBatch, *, ahead: bool) -> AbstractContextManager[None]: ...


class JointLoss(Protocol):
    """A loss that compares all samples of a step, such as a contrastive one: see joint_loss.py."""

    def start_step(self, batch: GlobalBatch, device: torch.device) -> JointPasses: ...


class Step:
    """One update from one global batch, in the parts that a step function calls in turn.

    Call `zero_grad`. Run the model under `autocast` on each of `micro_batches()`, and give each
    result to `backward`. Then call `update`. See docs/step.md for what you can change in between.

    Args:
        model: The module that the step calls, usually the result of `prepare_model`.
        batch: A `GlobalBatch`, or an ordinary batch, which counts as this process's equal share.
        optimizer: A torch optimizer, or a list or a mapping of them.
        accelerator: The `Accelerator`. Its `gradient_accumulation_steps` must be 1.
        count_items: `count_items(batch)` says how many items, such as tokens, a micro-batch's loss
            is a mean over. By default, the samples are counted.
        clip_grad_norm: The largest gradient norm. By default, nothing is clipped.
        clip_norm_type: The norm to clip and to report, such as 2, 1 or `math.inf`.
        skip_nonfinite: Drop the update on all processes if a loss or gradient is not finite.
        hooks: The hooks of the forward and backward events.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: Any,
        optimizer: Optimizer,
        accelerator: Accelerator,
        *,
        count_items: Callable[[Any], Any] | None = None,
        clip_grad_norm: float | None = None,
        clip_norm_type: float = 2.0,
        skip_nonfinite: bool = False,
        hooks: Hooks | None = None,
    ) -> None:
        if accelerator.gradient_accumulation_steps > 1:
            raise UserError(
                "Each batch makes one update, so gradient_accumulation_steps must be 1. To "
                "accumulate, set batch_size to that of an update, and micro_batch_size below it."
            )
        if isinstance(optimizer, (AcceleratedOptimizer, list, tuple, Mapping)):
            optimizer = as_one_optimizer(optimizer)
        if not isinstance(batch, GlobalBatch):
            batch = as_global_batch(batch, accelerator)
        self._model, self._batch, self._optimizer = model, batch, optimizer
        self._device, self._scaler = accelerator.device, accelerator.scaler
        self._accelerator, self._processes = accelerator, accelerator.num_processes
        self._sync = GradientSync(model, accelerator) if self._processes > 1 else None
        self._hooks = hooks or _NO_HOOKS
        self._clipping = clip_grad_norm, clip_norm_type
        self._restore_buffers = remember_buffers(model) if skip_nonfinite else None
        inner = model if type(model) is LossModule else unwrap(model, keep_loss=True)
        self._joint: JointLoss | None = inner.joint if isinstance(inner, LossModule) else None
        self._items, self._passes = self._plan_passes(count_items)

        self._pass_items: float | None = None  # Those of the pass that waits for `backward`.
        self._micro: MicroBatch | None = None  # That of this pass, unless it only looks ahead.
        self._last_pass: dict[str, Any] = {}  # What the hooks are shown of it.
        self._reports: list[tuple[dict[str, Any], float]] = []  # Each pass's figures and items.
        self._has_all_gradients = False

    @property
    def model(self) -> nn.Module:
        """The plain model, inside whatever `prepare_model` or Accelerate has put around it."""
        plain: nn.Module = unwrap(self._model)
        return plain

    def _plan_passes(
        self, count_items: Callable[[Any], Any] | None
    ) -> tuple[float, list[tuple[MicroBatch, float]]]:
        """The items of all processes, and the micro-batches to run here, each with its items."""
        passes: list[tuple[MicroBatch, float]] = []
        empty: list[tuple[MicroBatch, float]] = []
        for micro in self._batch.micro_batches:
            items = micro.count(count_items)
            (passes if items else empty).append((micro, items))
        all_items: float = self._batch.samples
        if count_items is not None:
            all_items = sum(items for _, items in passes)
            self._batch.items = all_items = all_reduce_sum(all_items) if self._sync else all_items
        # A joint loss compares samples with each other, so all take part, whatever their items.
        if self._joint and all_items:
            items_each = all_items / self._batch.samples
            return all_items, [(m, m.samples * items_each) for m in self._batch.micro_batches]
        # Collectives need equally many passes on every process, and a hook all samples' outputs.
        if all_items and (self._sync or self._batch.outputs is not None):
            passes += empty
        return all_items, passes

    def zero_grad(self) -> None:
        """Clear the gradients like `optimizer.zero_grad()`, but without its profiler overhead."""
        if type(self._optimizer).zero_grad is not Optimizer.zero_grad:
            return self._optimizer.zero_grad()
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def micro_batches(self) -> Iterator[Any]:
        """Yield this process's micro-batches, on the device, with the generators seeded for each.

        After the last, the gradients are those of the whole global batch: synced, unscaled and
        not yet clipped. The generators are then seeded alike on all processes. With a joint loss
        and several micro-batches, all come twice: first without gradients, for their features.
        """
        self._reports, self._has_all_gradients = [], False
        joint = None
        if self._joint and self._items:
            joint = self._joint.start_step(self._batch, self._device)
        if joint and len(self._passes) > 1:
            if getattr(self._model, "broadcast_buffers", False):  # As DDP is about to.
                broadcast_buffers(self.model)
            restore_buffers = remember_buffers(self._model)  # BatchNorm counts each sample once.
            yield from self._run_passes(joint, ahead=True)
            restore_buffers()
            torch.clear_autocast_cache()  # Its weights were cast without gradients.
        yield from self._run_passes(joint, ahead=False)
        self._finish_gradients()

    def _run_passes(self, joint: JointPasses | None, *, ahead: bool) -> Iterator[Any]:
        """Those that look ahead go through the script too, since it may change the data."""
        for micro, items in self._passes:
            is_plain = items and not (self._sync or joint)
            with _NO_CONTEXT if is_plain else self._around_pass(micro, items, joint, ahead=ahead):
                self._batch.reseed("forward", self._device, micro)
                data = micro.data_on(self._device)
                data, self._micro = (copy_nest(data), None) if ahead else (data, micro)
                self._pass_items, self._last_pass = items, {"batch": data}
                self._hooks.fire("forward:before", batch=data)
                yield data
            if self._pass_items is not None:
                raise UserError("Give each micro-batch's result to the step's own `backward`.")

    def _around_pass(
        self, micro: MicroBatch, items: float, joint: JointPasses | None, *, ahead: bool
    ) -> ExitStack:
        """On several processes, only the last pass syncs.

        A pass with no items only keeps this process in step with the others, and leaves no trace.
        """
        contexts, is_last = ExitStack(), micro is self._passes[-1][0] and not ahead
        if self._sync:
            contexts.enter_context(self._sync.last_pass() if is_last else self._sync.earlier_pass())
        if not items:
            contexts.callback(remember_buffers(self._model))
        if joint:
            contexts.enter_context(joint.running(micro, ahead=ahead))
        return contexts

    def autocast(self) -> AbstractContextManager[Any]:
        """Return `accelerator.autocast()`, or in fp32 a faster context that does nothing."""
        return self._accelerator.autocast() if self._accelerator.native_amp else _NO_CONTEXT

    def backward(self, result: Any) -> None:
        """Add the gradient of this micro-batch's loss, weighted by its share of the step's items.

        Args:
            result: What `compute_loss` returns: the mean loss, or a mapping with "loss" and other
                scalars to log. Give exactly one result for each micro-batch.
        """
        items, self._pass_items = self._pass_items, None
        if items is None:
            raise UserError("Call `backward` once for each micro-batch, with its summed losses.")
        if self._micro is None:  # A joint loss's first round, which only collects features.
            return
        loss, monitors, outputs = split_result(result)
        if self._batch.outputs is not None and self._micro.samples and not self._joint:
            own = self._batch.outputs.setdefault(self._micro.number, {})
            own |= per_sample(outputs, self._micro.samples)
        self._last_pass.update(loss=loss, monitors=monitors, outputs=outputs)
        self._hooks.fire("forward:after", **self._last_pass)
        self._hooks.fire("backward:before", **self._last_pass)
        if loss.requires_grad:
            weight = items / self._items * self._processes  # DDP divides by the processes.
            weighted = loss if weight == 1 else loss * weight
            if self._scaler is not None:
                weighted = self._scaler.scale(weighted)
            if items:
                weighted.backward()
            else:
                with muting_gradients(loss):
                    weighted.backward()
        if items:  # A CUDA graph's next pass would write over the loss.
            kept = copied(loss) if len(self._passes) > 1 else loss.detach()
            self._reports.append(({"loss": kept, **monitors_to_keep(monitors)}, items))

    def _finish_gradients(self) -> None:
        self._has_all_gradients = True
        if not self._items:
            self._batch.reseed("update", self._device)
            return
        if self._sync:
            self._sync.finish(self._optimizer)
        if any(p.grad is not None for g in self._optimizer.param_groups for p in g["params"]):
            if self._scaler is not None:
                self._scaler.unscale_(self._optimizer)
            self._batch.reseed("update", self._device)
            self._hooks.fire("backward:after", **self._last_pass)

    def update(self, closure: Callable[[], object] | None = None) -> dict[str, Any]:
        """Clip the gradients and step the optimizer, or skip the update.

        Args:
            closure: A function that computes the gradients again, for LBFGS, SAM and their like.

        Returns:
            This process's means of the loss and the other scalars, the "items" that they are means
            over, the "grad_norm" before clipping and, in fp16 or after a dropped update, "skipped".
        """
        if not self._has_all_gradients:
            raise UserError("Go through all of the step's `micro_batches()` before its `update`.")
        result = _means(self._reports)
        if self._items:
            self._clip_and_step(result, closure)
        give_back_after_step(self._device)
        return result

    def _clip_and_step(self, result: dict[str, Any], closure: Callable[[], object] | None) -> None:
        if (norm := clip_gradients(self._optimizer, *self._clipping)) is not None:
            result["grad_norm"] = norm
            self._step_or_skip(result, closure)
        elif all_reduce_sum(abs(float(result.get("loss", 0))) > 1e-6):  # 0 has nothing to teach.
            raise UserError(
                "The optimizer's parameters got no gradient. Is the loss detached, or was the "
                "optimizer built for another model? For a batch that has nothing to learn from, "
                "return a loss of 0."
            )
        self._batch.uses += 1

    def _step_or_skip(self, result: dict[str, Any], closure: Callable[[], object] | None) -> None:
        loss, norm = result.get("loss", 0), result["grad_norm"]
        arguments: list[Any] = []
        if may_need_closure(type(self._optimizer).step):
            compute_again = partial(self._compute_again, closure)
            arguments.append(build_closure(self._optimizer, compute_again, self._global_loss))
        if self._restore_buffers and all_reduce_sum(not (math.isfinite(loss) and norm.isfinite())):
            result["skipped"] = True
            self._restore_buffers()
        elif self._scaler is not None:
            # The scaler skips an overflow, which is normal as long as the loss is finite.
            result["skipped"] = ~norm.isfinite() & torch.as_tensor(loss).isfinite()
            self._scaler.step(self._optimizer, *arguments)
        else:
            self._optimizer.step(*arguments)
        if self._scaler is not None:
            self._scaler.update()

    def _compute_again(self, closure: Callable[[], object] | None) -> None:
        needs = f"{type(self._optimizer).__name__} computes the gradients again within its step"
        if closure is None:
            raise UserError(f"{needs}. Pass the function that does so to `update`.")
        if self._scaler is not None:
            raise UserError(f"{needs}, which fp16's loss scaler cannot follow. Use bf16 or fp32.")
        closure()
        clip_gradients(self._optimizer, *self._clipping)

    def _global_loss(self) -> float:
        means = _means(self._reports)
        return all_reduce_sum(float(means.get("loss", 0) * means["items"])) / self._items


def train_step(
    model: nn.Module,
    batch: Any,
    optimizer: Optimizer,
    accelerator: Accelerator,
    *,
    compute_loss: Callable[..., Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Update the model once, with the gradient of the mean loss over the whole global batch.

    It calls the parts of a `Step` in turn, and returns what `Step.update` does. train.py has a
    copy of it, for you to edit.

    Args:
        model: The result of `prepare_model`, or a plain model if you pass `compute_loss`.
        batch: A `GlobalBatch`, or an ordinary batch, which counts as this process's equal share.
        optimizer: A torch optimizer, or a list or a mapping of them.
        accelerator: The `Accelerator` of this process.
        compute_loss: `compute_loss(model, batch)` gives the loss. By default, `model(batch)` does.
        **options: Passed to `Step`, such as `clip_grad_norm` and `hooks`.
    """
    step = Step(model, batch, optimizer, accelerator, **options)

    def compute_gradients() -> None:
        step.zero_grad()
        for data in step.micro_batches():
            with step.autocast():
                result = compute_loss(model, data) if compute_loss else model(data)
            step.backward(result)

    try:
        compute_gradients()
        return step.update(compute_gradients)
    finally:
        give_back_after_step(accelerator.device)


def clip_gradients(optimizer: Optimizer, max_norm: float | None, norm_type: float) -> Tensor | None:
    """Scale the gradients down to `max_norm`, if there is one.

    Returns their norm before that, or None if there are no gradients.
    """
    parameters, dense = [], []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                parameters.append(parameter)
                dense.append(gradient.coalesce().values() if gradient.is_sparse else gradient)
    if not dense:
        return None
    norms = foreach_norm(dense, norm_type)
    if len(set(map(Tensor.get_device, norms))) > 1:
        norms = tuple(norm.to(norms[0].device) for norm in norms)
    norm: Tensor = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    if hasattr(norm, "full_tensor"):  # Under FSDP, each process has a part of it.
        norm = norm.full_tensor()
    if max_norm is not None:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm


def _means(reports: list[tuple[dict[str, Any], float]]) -> dict[str, Any]:
    """The passes' figures, weighted by their items, and the sum of those."""
    if len(reports) == 1:
        figures, items = reports[0]
        return {**figures, "items": items}
    means: dict[str, Any] = {}
    for name in dict.fromkeys(name for figures, _ in reports for name in figures):
        present = [(figures[name], items) for figures, items in reports if name in figures]
        all_items = sum(items for _, items in present)
        means[name] = sum(
            torch.as_tensor(value).float() * (items / all_items) for value, items in present
        )
    return {**means, "items": sum(items for _, items in reports)}
