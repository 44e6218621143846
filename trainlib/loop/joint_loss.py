"""A loss over the whole global batch, with the activations of one micro-batch at a time.

The loss needs all samples' features before any backward pass. A process with several micro-batches
therefore first computes their features without gradients. Its first real pass then computes the
loss, and that pass's backward leaves the gradient of every feature. Each later pass computes its
features again, with the same draws, and sends its part of that gradient through the model.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn

from trainlib.data.batches import GlobalBatch, MicroBatch
from trainlib.distributed.collectives import all_reduce_sum
from trainlib.distributed.processes import is_main
from trainlib.errors import UserError
from trainlib.loop.losses import split_result
from trainlib.loop.outputs import Columns, gather_parts, join, per_sample


class JointLoss:
    """Stands in for `compute_loss`. Outside a step, it takes its batch for the whole one."""

    def __init__(self, features: Callable[..., Any], loss: Callable[..., Any]) -> None:
        self.features, self.loss = features, loss
        self.is_compiled = self.has_repeated = False
        self.current_pass: Callable[[nn.Module, Any], Any] | None = None

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        if self.current_pass is not None:
            return self.current_pass(model, batch)
        return self.loss(model, self.features(model, batch))

    def start_step(self, batch: GlobalBatch, device: torch.device) -> "JointPasses":
        return JointPasses(self, batch, device)

    def features_of(self, model: nn.Module, batch: Any, samples: int) -> Columns:
        """`samples` is 0 for a filler, whose size is not known."""
        features = self.features(model, batch)
        if not isinstance(features, Mapping):
            raise UserError(
                "compute_features must return a mapping such as {'image': ..., 'text': ...}, "
                f"not {type(features).__name__}."
            )
        if samples and (odd := features.keys() - per_sample(features, samples).keys()):
            raise UserError(
                f"compute_features' '{min(map(str, odd))}' must have an entry for each of "
                f"{samples} samples. Return several views under names of their own, and read a "
                "temperature from the model in compute_joint_loss."
            )
        for name, value in features.items():
            if isinstance(value, list | tuple) and any(map(_has_gradient, value)):
                raise UserError(
                    f"compute_features' '{name}' needs gradients, so it must be one tensor and "
                    "not a list. Pad its entries to a fixed length, and return a mask too."
                )
        return dict(features)


def join_features(parts: dict[int, Columns]) -> Columns:
    first, joined = next(iter(parts.values())), join(list(parts.values()))
    for name, value in first.items():
        if torch.is_tensor(value) and not torch.is_tensor(joined.get(name)):
            raise UserError(
                f"compute_features' '{name}' must have the same shape in each micro-batch, apart "
                "from the samples. Pool it, or pad it to a fixed length."
            )
    return joined


class JointPasses:
    """The passes of one step. Each returns the whole batch's loss, with a gradient that the step's
    weighting by samples turns into that pass's part of the whole gradient.
    """

    def __init__(self, joint: JointLoss, batch: GlobalBatch, device: torch.device) -> None:
        self._joint, self._batch, self._device = joint, batch, device
        self._features: dict[int, Columns] = {}  # This process's, by micro-batch.
        self._result: dict[Any, Any] = {}
        self._with_gradient: set[Any] = set()  # The features that had one in the first pass.
        self._used: set[Any] = set()  # Those of them that the loss has sent a gradient to.
        self._reaching_loss: Tensor | None = None  # The gradient that arrived at the joint loss.
        # Parameters in the loss itself get their gradient in the first passes alone.
        self._first_share = all_reduce_sum(batch.micro_batches[0].samples) / batch.samples

    @contextmanager
    def running(self, micro: MicroBatch, *, ahead: bool) -> Iterator[None]:
        """Inside, the joint loss is this micro-batch's pass."""

        def run(model: nn.Module, data: Any) -> Any:
            features = self._joint.features_of(model, data, micro.samples)
            if ahead:
                self._keep(micro, features)
                return {"loss": torch.zeros((), device=self._device)}
            if micro.samples and micro.number in self._features:
                self._check_repeat(features, self._features[micro.number])
            if micro is self._batch.micro_batches[0]:
                return self._first_pass(model, micro, features)
            return self._later_pass(micro, features)

        self._joint.current_pass = run
        try:
            # Compiled without gradients, it would be another graph, which may draw otherwise.
            with torch.set_grad_enabled(not ahead or self._joint.is_compiled):
                yield
        finally:
            self._joint.current_pass = None

    def _keep(self, micro: MicroBatch, features: Columns) -> None:
        if micro.samples:  # Copies, since a view would keep a whole activation alive.
            self._features[micro.number] = {
                name: value.detach().clone() if torch.is_tensor(value) else value
                for name, value in features.items()
            }

    def _check_repeat(self, again: Columns, before: Columns) -> None:
        """Only once for each launch, since it waits for the device."""
        if self._joint.has_repeated:
            return
        self._joint.has_repeated = True
        for name in filter(lambda name: torch.is_tensor(again[name]), again):
            now, then = again[name].detach().float(), before[name].detach().float()
            if again[name].is_floating_point() and (now - then).norm() > 0.02 * then.norm():
                raise UserError(
                    f"With several micro-batches, compute_features runs twice, and its '{name}' "
                    "came out differently. It must draw from the global generators only, and "
                    "change no state but the model's buffers."
                )

    def _first_pass(self, model: nn.Module, micro: MicroBatch, features: Columns) -> Any:
        self._keep(micro, features)
        self._with_gradient = {name for name in features if _has_gradient(features[name])}
        parts = gather_parts(self._features, self._device)
        for number, own in self._features.items():
            for name in self._with_gradient:
                own[name].requires_grad_()
            parts[number] = own
        if micro.samples:
            factor = self._first_share / (micro.samples / self._batch.samples)
            parts[micro.number] = self._watched(features, factor)
        else:  # A filler adds no rows, and its backward pass goes the way of the others'.
            parts[-1] = self._watched({name: value[:0] for name, value in features.items()}, 0)
        whole = join_features(parts)
        self._batch.reseed("joint", self._device)  # Alike on all processes.
        loss, monitors, outputs = split_result(self._joint.loss(model, dict(whole)))

        if self._batch.outputs is not None and is_main():  # One process hands in all of them.
            columns = per_sample(whole | outputs, len(next(iter(whole.values()))))
            self._batch.outputs[self._batch.number] = convert_to_fp32(columns)
        self._result = {"loss": loss.detach(), **monitors}
        if loss.requires_grad:
            loss.register_hook(self._note_gradient)
            loss = _with_hook(loss, lambda gradient: gradient / self._first_share)
        return {**outputs, **monitors, "loss": loss}

    def _watched(self, features: Columns, factor: float) -> Columns:
        """The same values. Their gradients are noted, and multiplied."""

        def pass_on(name: Any, gradient: Tensor) -> Tensor:
            self._used.add(name)
            return gradient * factor

        watched = {k: _with_hook(features[k], partial(pass_on, k)) for k in self._with_gradient}
        return features | watched

    def _note_gradient(self, gradient: Tensor) -> None:
        self._reaching_loss = gradient

    def _later_pass(self, micro: MicroBatch, features: Columns) -> Any:
        names = {name for name in features if _has_gradient(features[name])}
        if micro.samples and (late := names - self._with_gradient):
            raise UserError(
                f"compute_features' '{min(map(str, late))}' needs gradients in some micro-batches "
                "and not in others. Always compute it through the model, and mask what is absent."
            )
        tensors = {name: features[name] for name in features if name in names & self._used}
        if self._reaching_loss is None or not tensors:
            return dict(self._result)
        if micro.samples:
            gradients = [self._features[micro.number][name].grad for name in tensors]
        else:
            gradients = [torch.zeros_like(tensor) for tensor in tensors.values()]
        divisor = self._reaching_loss * (micro.samples / self._batch.samples)
        loss = _KnownGradients.apply(self._result["loss"], gradients, divisor, *tensors.values())
        return self._result | {"loss": loss}


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _with_hook(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A view whose gradient is changed on its way back, where the tensor's other uses are not."""
    view = tensor.view_as(tensor)
    view.register_hook(lambda gradient: None if gradient is None else change(gradient))
    return view


class _KnownGradients(torch.autograd.Function):
    """The loss as a function of features whose gradients have been computed already.

    Those were scaled by `divisor`, as fp16 needs them to be, and are scaled anew on the way back.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Any, divisor: Any, *features: Tensor) -> Tensor:
        ctx.gradients, ctx.divisor = gradients, divisor
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, arriving: Tensor) -> Any:
        factor = torch.nan_to_num(arriving / ctx.divisor)  # For a filler, that is 0 / 0.
        return None, None, None, *(gradient * factor for gradient in ctx.gradients)
