"""One optimizer step: the bookkeeping around forward, backward and update.

`train_step` shows the order of the parts. A "pass" is the forward and backward of one micro-batch,
and its "items" are what its loss is a mean over: samples, or for instance tokens.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from trainlib.loop.graph import zeroing_gradients
from trainlib.loop.hooks import Hooks
from trainlib.loop.losses import LossModule, detached_copy, monitors_to_keep, split_result
from trainlib.loop.outputs import per_sample
from trainlib.optim.combined import as_one_optimizer
from trainlib.seeding import restore_generators_unless_in_loop

# Built once, since a small model's step would notice the time that it takes.
_NO_HOOKS = Hooks()
_NO_CONTEXT = nullcontext()


class JointPasses(Protocol):
    """The passes of one step of a `JointLoss`."""

    def running(self, micro: MicroBatch, *, features_only: bool) -> AbstractContextManager[None]:
        """Return the context of one pass. With `features_only`, the pass only collects features."""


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
        optimizer: Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer],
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
        self._model = model
        self._batch: GlobalBatch = batch
        self._optimizer: Optimizer = optimizer  # type: ignore[assignment]  # It is one by now.
        self._accelerator = accelerator
        self._device = accelerator.device
        self._scaler = accelerator.scaler  # None, except in fp16.
        self._processes = accelerator.num_processes
        self._sync = GradientSync(model, accelerator) if self._processes > 1 else None
        self._hooks = hooks or _NO_HOOKS
        self._max_norm = clip_grad_norm
        self._norm_type = clip_norm_type
        # Set only with `skip_nonfinite`: a dropped update must leave no NaN in BatchNorm's buffers.
        self._restore_buffers = remember_buffers(model) if skip_nonfinite else None
        inner = model if type(model) is LossModule else unwrap(model, keep_loss=True)
        self._joint_loss: JointLoss | None = inner.joint if isinstance(inner, LossModule) else None
        self._total_items, self._passes = self._plan_passes(count_items)

        # The current pass, which `micro_batches` has yielded and `backward` completes.
        self._pass_items: float | None = None  # None once `backward` has been called.
        self._micro: MicroBatch | None = None  # None if the pass only collects features.
        self._hook_values: dict[str, Any] = {}

        self._pass_results: list[tuple[dict[str, Any], float]] = []  # Each one's scalars and items.
        self._has_all_gradients = False

    @property
    def model(self) -> nn.Module:
        """The plain model, inside whatever `prepare_model` or Accelerate has put around it."""
        plain: nn.Module = unwrap(self._model)
        return plain

    def _plan_passes(
        self, count_items: Callable[[Any], Any] | None
    ) -> tuple[float, list[tuple[MicroBatch, float]]]:
        """Return the items of all processes together, and this process's passes.

        Each pass is a micro-batch with its number of items. A micro-batch with no items is dropped,
        unless other processes, a hook or a joint loss need it to run.
        """
        passes = []
        empty_passes = []
        for micro in self._batch.micro_batches:
            items = micro.count(count_items)
            if items:
                passes.append((micro, items))
            else:
                empty_passes.append((micro, items))

        total_items: float = self._batch.samples  # Those of all processes.
        if count_items is not None:
            total_items = sum(items for _, items in passes)
            if self._sync:
                total_items = all_reduce_sum(total_items)
            self._batch.items = total_items
        if not total_items:
            return total_items, passes

        if self._joint_loss:
            # It compares samples with each other, so all weigh the same, whatever their items.
            items_each = total_items / self._batch.samples
            passes = [(micro, micro.samples * items_each) for micro in self._batch.micro_batches]
        elif self._sync or self._batch.outputs is not None:
            # Collectives need equally many passes on all processes, and hooks need all outputs.
            passes += empty_passes
        return total_items, passes

    def zero_grad(self) -> None:
        """Clear the gradients like `optimizer.zero_grad()`, but without its profiler overhead."""
        if type(self._optimizer).zero_grad is not Optimizer.zero_grad:  # A subclass has its own.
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
        self._pass_results = []
        self._has_all_gradients = False
        joint = None
        if self._joint_loss and self._total_items:
            joint = self._joint_loss.start_step(self._batch, self._device)
        if joint and len(self._passes) > 1:
            # The loss needs all samples' features before any backward pass, so a first round
            # computes them without gradients. It must leave no trace in the model.
            # DDP would broadcast the buffers at the first pass, too late for the copy below.
            if getattr(self._model, "broadcast_buffers", False):
                broadcast_buffers(self.model)
            restore_buffers = remember_buffers(self._model)
            yield from self._run_passes(joint, features_only=True)
            restore_buffers()  # So that BatchNorm counts each sample once.
            torch.clear_autocast_cache()  # It holds weights that were cast without gradients.
        yield from self._run_passes(joint, features_only=False)
        self._finish_gradients()

    def _run_passes(self, joint: JointPasses | None, *, features_only: bool) -> Iterator[Any]:
        """Yield each pass's data, and keep the pass's context open until the caller comes back.

        The caller runs the model and then `backward`, which finds the pass in `_micro` and
        `_pass_items`, and resets the latter to show that it was called.

        The passes that only collect a joint loss's features are yielded too, since the caller may
        change the data before it runs the model.
        """
        for micro, items in self._passes:
            context: AbstractContextManager[object] = _NO_CONTEXT
            if self._sync or joint or not items:
                context = self._pass_context(micro, items, joint, features_only=features_only)
            with context:
                self._batch.reseed("forward", self._device, micro)
                data = micro.data_on(self._device)
                if features_only:
                    data = copy_nest(data)  # The second round must find the data unchanged.
                self._micro = None if features_only else micro
                self._pass_items = items
                self._hook_values = {"batch": data}
                self._hooks.fire("forward:before", batch=data)
                yield data
            if self._pass_items is not None:
                raise UserError("Give each micro-batch's result to the step's own `backward`.")

    def _pass_context(
        self, micro: MicroBatch, items: float, joint: JointPasses | None, *, features_only: bool
    ) -> ExitStack:
        """Enter the contexts that one pass needs, and return the stack that closes them."""
        contexts = ExitStack()
        if self._sync:  # Only the last pass syncs the gradients between the processes.
            last_micro, _ = self._passes[-1]
            is_last = micro is last_micro and not features_only
            contexts.enter_context(self._sync.last_pass() if is_last else self._sync.earlier_pass())
        if not items:  # A pass with no items must not change the buffers.
            contexts.callback(remember_buffers(self._model))
        if joint:
            contexts.enter_context(joint.running(micro, features_only=features_only))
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
        items = self._pass_items
        if items is None:
            raise UserError("Call `backward` once for each micro-batch, with its summed losses.")
        self._pass_items = None
        micro = self._micro
        if micro is None:  # A joint loss's first round, which only collects features.
            return

        loss, monitors, outputs = split_result(result)
        # A "step:after" hook wants the outputs. A joint loss collects them by itself.
        if self._batch.outputs is not None and micro.samples and not self._joint_loss:
            collected = self._batch.outputs.setdefault(micro.number, {})
            collected |= per_sample(outputs, micro.samples)
        self._hook_values.update(loss=loss, monitors=monitors, outputs=outputs)
        self._hooks.fire("forward:after", **self._hook_values)
        self._hooks.fire("backward:before", **self._hook_values)

        if loss.requires_grad:
            # DDP averages over the processes. Multiplying by their number makes that a sum.
            weight = items / self._total_items * self._processes
            weighted_loss = loss if weight == 1 else loss * weight
            if self._scaler is not None:
                weighted_loss = self._scaler.scale(weighted_loss)
            if items:
                weighted_loss.backward()
            else:  # The other processes may wait for this backward pass, but it must add nothing.
                with zeroing_gradients(loss):
                    weighted_loss.backward()

        if items:
            # With CUDA graphs, the next pass would overwrite this loss.
            kept_loss = detached_copy(loss) if len(self._passes) > 1 else loss.detach()
            self._pass_results.append(({"loss": kept_loss, **monitors_to_keep(monitors)}, items))

    def _finish_gradients(self) -> None:
        """Sync and unscale the gradients, seed all processes alike, and fire "backward:after"."""
        self._has_all_gradients = True
        if not self._total_items:  # No process has run a pass.
            self._batch.reseed("update", self._device)
            return
        if self._sync:
            self._sync.finish(self._optimizer)
        groups = self._optimizer.param_groups
        # Without any gradient there is no update, and `update` decides whether that is an error.
        if any(parameter.grad is not None for group in groups for parameter in group["params"]):
            if self._scaler is not None:
                self._scaler.unscale_(self._optimizer)
            self._batch.reseed("update", self._device)
            self._hooks.fire("backward:after", **self._hook_values)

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
        result = _weighted_means(self._pass_results)
        if self._total_items:
            grad_norm = clip_gradients(self._optimizer, self._max_norm, self._norm_type)
            loss = result.get("loss", 0)  # This process may have had no items.
            if grad_norm is not None:
                result["grad_norm"] = grad_norm
                self._step_or_skip(result, loss, grad_norm, closure)
            elif all_reduce_sum(abs(float(loss)) > 1e-6):  # If any process's loss is not 0.
                raise UserError(
                    "The optimizer's parameters got no gradient. Is the loss detached, or was the "
                    "optimizer built for another model? For a batch that has nothing to learn "
                    "from, return a loss of 0."
                )
            self._batch.uses += 1  # Another update from this batch gets other random numbers.
        restore_generators_unless_in_loop(self._device)
        return result

    def _step_or_skip(
        self,
        result: dict[str, Any],
        loss: Tensor | float,
        grad_norm: Tensor,
        closure: Callable[[], object] | None,
    ) -> None:
        """Step the optimizer, or drop the update and mark `result` as "skipped"."""
        step_args: list[Any] = []  # The closure, if the optimizer takes one.
        if may_need_closure(type(self._optimizer).step):
            recompute = partial(self._recompute_gradients, closure)
            step_args.append(build_closure(self._optimizer, recompute, self._global_loss))

        # `_restore_buffers` is None unless `skip_nonfinite` was given.
        if self._restore_buffers and _is_nonfinite_anywhere(loss, grad_norm):
            result["skipped"] = True
            self._restore_buffers()
        elif self._scaler is not None:
            # The scaler skips an overflow, which is normal as long as the loss is finite. The flag
            # stays a tensor, since reading it would wait for the GPU.
            result["skipped"] = ~grad_norm.isfinite() & torch.as_tensor(loss).isfinite()
            self._scaler.step(self._optimizer, *step_args)
        else:
            self._optimizer.step(*step_args)
        if self._scaler is not None:
            self._scaler.update()

    def _recompute_gradients(self, closure: Callable[[], object] | None) -> None:
        """Compute and clip the gradients again, for an optimizer that has called its closure."""
        reason = f"{type(self._optimizer).__name__} computes the gradients again within its step"
        if closure is None:
            raise UserError(f"{reason}. Pass the function that does so to `update`.")
        if self._scaler is not None:
            raise UserError(f"{reason}, which fp16's loss scaler cannot follow. Use bf16 or fp32.")
        closure()
        clip_gradients(self._optimizer, self._max_norm, self._norm_type)

    def _global_loss(self) -> float:
        """Return the mean loss over the items of all processes."""
        means = _weighted_means(self._pass_results)
        loss_sum = float(means.get("loss", 0) * means["items"])
        return all_reduce_sum(loss_sum) / self._total_items


def train_step(
    model: nn.Module,
    batch: Any,
    optimizer: Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer],
    accelerator: Accelerator,
    *,
    compute_loss: Callable[..., Any] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Update the model once, with the gradient of the mean loss over the whole global batch.

    It calls the parts of a `Step` in turn, and returns what `Step.update` does. To change the
    step, copy this function, as train.py does.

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
    finally:  # `update` does this too, but an error may come before it.
        restore_generators_unless_in_loop(accelerator.device)


def clip_gradients(optimizer: Optimizer, max_norm: float | None, norm_type: float) -> Tensor | None:
    """Scale the gradients down to `max_norm`, if there is one.

    Returns their norm before that, or None if there are no gradients.
    """
    parameters = []
    gradients = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is not None:
                parameters.append(parameter)
                gradients.append(gradient.coalesce().values() if gradient.is_sparse else gradient)
    if not gradients:
        return None
    norms = foreach_norm(gradients, norm_type)
    if len(set(map(Tensor.get_device, norms))) > 1:  # The model is spread over several devices.
        norms = tuple(norm.to(norms[0].device) for norm in norms)
    total_norm: Tensor = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    if hasattr(total_norm, "full_tensor"):  # Under FSDP, each process has a part of it.
        total_norm = total_norm.full_tensor()
    if max_norm is not None:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, total_norm)
    return total_norm


def _is_nonfinite_anywhere(loss: Tensor | float, grad_norm: Tensor) -> bool:
    """Return whether any process has a loss or a gradient that is not finite."""
    is_finite = math.isfinite(loss) and grad_norm.isfinite()
    return all_reduce_sum(not is_finite) > 0


def _weighted_means(pass_results: list[tuple[dict[str, Any], float]]) -> dict[str, Any]:
    """Return each scalar's mean over the passes that have it, and the sum of all their "items"."""
    if len(pass_results) == 1:
        scalars, items = pass_results[0]
        return {**scalars, "items": items}
    items_by_name: defaultdict[str, float] = defaultdict(float)
    for scalars, items in pass_results:
        for name in scalars:
            items_by_name[name] += items
    means: defaultdict[str, Tensor | float] = defaultdict(float)
    for scalars, items in pass_results:
        for name, value in scalars.items():
            share = items / items_by_name[name]
            # Not `+=`: a sum that began on the CPU cannot take a GPU's value in place.
            means[name] = means[name] + torch.as_tensor(value).float() * share
    return {**means, "items": sum(items for _, items in pass_results)}
