"""A loss over the whole global batch, with the activations of one micro-batch at a time.

The loss needs all samples' features before any backward pass. A process with several micro-batches
therefore first computes their features without gradients. Its first real pass then computes the
loss, and that pass's backward leaves the gradient of every feature. Each later pass computes its
features again, with the same random numbers, and sends its part of that gradient through the model.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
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
from trainlib.loop.losses import detached_copy, split_result
from trainlib.loop.outputs import Columns, gather_parts, join, per_sample


class JointLoss:
    """A `compute_loss` in two parts: each sample's features, and a loss that compares them all.

    Inside a step, a call runs one of that step's `JointPasses`. Outside, it treats its batch as the
    whole global batch.
    """

    def __init__(self, features: Callable[..., Any], loss: Callable[..., Any]) -> None:
        self.features = features
        self.loss = loss
        self.is_compiled = False
        self.has_checked_repeat = False
        self.current_pass: Callable[[nn.Module, Any], Any] | None = None

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        if self.current_pass is not None:
            return self.current_pass(model, batch)
        return self.loss(model, self.features(model, batch))

    def start_step(self, batch: GlobalBatch, device: torch.device) -> "JointPasses":
        """Return the passes of a new step. Call it on all processes."""
        return JointPasses(self, batch, device)

    def features_of(self, model: nn.Module, batch: Any, samples: int) -> Columns:
        """Return a micro-batch's features, after checking that they can be joined with others'.

        `samples` is 0 for a filler, whose size is not known.
        """
        features = self.features(model, batch)
        if not isinstance(features, Mapping):
            raise UserError(
                "compute_features must return a mapping such as {'image': ..., 'text': ...}, "
                f"not {type(features).__name__}."
            )
        invalid = features.keys() - per_sample(features, samples).keys()
        if samples and invalid:
            raise UserError(
                f"compute_features' '{min(map(str, invalid))}' must have an entry for each of "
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
    """Concatenate the features of several micro-batches along the samples."""
    features = list(parts.values())
    joined = join(features)
    for name, value in features[0].items():
        if torch.is_tensor(value) and not torch.is_tensor(joined.get(name)):
            raise UserError(
                f"compute_features' '{name}' must have the same shape in each micro-batch, apart "
                "from the samples. Pool it, or pad it to a fixed length."
            )
    return joined


def count_samples(features: Columns) -> int:
    return len(next(iter(features.values())))


class JointPasses:
    """The forward passes of one step on this process, one for each micro-batch.

    Each returns the whole batch's loss. `Step` weights that by the micro-batch's share of the
    samples, which suits a mean but not a joint loss. So the gradients are scaled here to cancel
    that weight, and the passes of all processes add up to the gradient of the whole batch.
    """

    def __init__(self, joint: JointLoss, batch: GlobalBatch, device: torch.device) -> None:
        self._joint = joint
        self._batch = batch
        self._device = device
        self._features: dict[int, Columns] = {}  # Detached copies, by micro-batch number.
        # The first pass and its backward pass set these four, for the later passes.
        self._result: dict[str, Any] = {}  # The loss, detached, and the monitors.
        self._differentiable: set[Hashable] = set()  # The names of the features with a gradient.
        self._used: set[Hashable] = set()  # Those of them that the loss has sent a gradient to.
        self._loss_gradient: Tensor | None = None  # The gradient that arrived at the joint loss.
        # The weights of all processes' first passes together. Parameters in the loss itself, such
        # as a temperature, get their gradient in those passes alone.
        self._first_share = all_reduce_sum(batch.micro_batches[0].samples) / batch.samples

    @contextmanager
    def running(self, micro: MicroBatch, *, features_only: bool) -> Iterator[None]:
        """Make a call of the joint loss inside this block run this micro-batch's pass.

        With `features_only`, the pass only stores its features, and returns a loss of 0.
        """

        def run(model: nn.Module, data: Any) -> dict[str, Any]:
            features = self._joint.features_of(model, data, micro.samples)
            if features_only:
                self._store(micro, features)
                return {"loss": torch.zeros((), device=self._device)}
            if micro.samples and micro.number in self._features:
                self._check_repeat(features, self._features[micro.number])
            if micro is self._batch.micro_batches[0]:
                return self._first_pass(model, micro, features)
            return self._later_pass(micro, features)

        self._joint.current_pass = run
        try:
            # Compiled without gradients, it would be another graph, with other random numbers.
            with torch.set_grad_enabled(not features_only or self._joint.is_compiled):
                yield
        finally:
            self._joint.current_pass = None

    def _store(self, micro: MicroBatch, features: Columns) -> None:
        """Keep detached copies of the features. A view would keep a whole activation alive."""
        if micro.samples:
            self._features[micro.number] = {
                name: detached_copy(value) for name, value in features.items()
            }

    def _check_repeat(self, features: Columns, stored: Columns) -> None:
        """Raise if the features differ from those of the same micro-batch's pass ahead.

        This is checked only once for each launch, since it waits for the device.
        """
        if self._joint.has_checked_repeat:
            return
        self._joint.has_checked_repeat = True
        for name, value in features.items():
            if not (torch.is_tensor(value) and value.is_floating_point()):
                continue
            before = stored[name].detach().float()
            if (value.detach().float() - before).norm() > 0.02 * before.norm():
                raise UserError(
                    f"With several micro-batches, compute_features runs twice, and its '{name}' "
                    "came out differently. It must draw from the global generators only, and "
                    "change no state but the model's buffers."
                )

    def _first_pass(self, model: nn.Module, micro: MicroBatch, features: Columns) -> dict[str, Any]:
        """Compute the joint loss from all processes' features.

        Its backward pass sends this micro-batch's gradient through the model, and leaves that of
        each later micro-batch in the `.grad` of its stored features.
        """
        self._store(micro, features)
        self._differentiable = _differentiable_names(features)
        parts = gather_parts(self._features, self._device) | self._features
        for stored in self._features.values():
            for name in self._differentiable:
                stored[name].requires_grad_()
        if micro.samples:
            share = micro.samples / self._batch.samples
            parts[micro.number] = self._scale_gradients(features, self._first_share / share)
        else:  # A filler adds no rows, but its backward pass must reach the same parameters.
            no_rows = {name: value[:0] for name, value in features.items()}
            parts[-1] = self._scale_gradients(no_rows, 0)
        all_features = join_features(parts)
        self._batch.reseed("joint", self._device)  # Alike on all processes.
        loss, monitors, outputs = split_result(self._joint.loss(model, dict(all_features)))

        if self._batch.outputs is not None and is_main():  # One process reports all samples.
            columns = per_sample(all_features | outputs, count_samples(all_features))
            self._batch.outputs[self._batch.number] = convert_to_fp32(columns)
        self._result = {"loss": loss.detach(), **monitors}
        if loss.requires_grad:
            loss.register_hook(self._record_loss_gradient)
            loss = _with_hook(loss, lambda gradient: gradient / self._first_share)
        return {**outputs, **monitors, "loss": loss}

    def _scale_gradients(self, features: Columns, factor: float) -> Columns:
        """Return the same features, with hooks that scale their gradients and fill `_used`."""

        def scale(name: Hashable, gradient: Tensor) -> Tensor:
            self._used.add(name)
            return gradient * factor

        return features | {
            name: _with_hook(features[name], partial(scale, name)) for name in self._differentiable
        }

    def _record_loss_gradient(self, gradient: Tensor) -> None:
        self._loss_gradient = gradient

    def _later_pass(self, micro: MicroBatch, features: Columns) -> dict[str, Any]:
        """Return the first pass's loss, as a function of this micro-batch's features."""
        differentiable = _differentiable_names(features)
        unexpected = differentiable - self._differentiable
        if micro.samples and unexpected:
            raise UserError(
                f"compute_features' '{min(map(str, unexpected))}' needs gradients in some "
                "micro-batches and not in others. Always compute it through the model, and mask "
                "what is absent."
            )
        used = {name: features[name] for name in features if name in differentiable & self._used}
        if self._loss_gradient is None or not used:
            return dict(self._result)
        if micro.samples:
            gradients = [self._features[micro.number][name].grad for name in used]
        else:
            gradients = [torch.zeros_like(tensor) for tensor in used.values()]
        divisor = self._loss_gradient * (micro.samples / self._batch.samples)
        loss = _KnownGradients.apply(self._result["loss"], gradients, divisor, *used.values())
        return self._result | {"loss": loss}


def _has_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _differentiable_names(features: Columns) -> set[Hashable]:
    return {name for name in features if _has_gradient(features[name])}


def _with_hook(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Return a view whose gradient goes through `change`. The tensor's other uses are left out."""
    view = tensor.view_as(tensor)
    view.register_hook(lambda gradient: None if gradient is None else change(gradient))
    return view


class _KnownGradients(torch.autograd.Function):
    """The loss as a function of features whose gradients have been computed already.

    Those gradients carry the first pass's weight, and in fp16 the loss scale. `divisor` is that
    factor times this pass's weight, so the arriving gradient divided by it cancels both weights.
    """

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, gradients: list[Tensor], divisor: Tensor, *features: Tensor
    ) -> Tensor:
        ctx.gradients = gradients
        ctx.divisor = divisor
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, arriving: Tensor) -> tuple[Tensor | None, ...]:
        factor = torch.nan_to_num(arriving / ctx.divisor)  # For a filler, that is 0 / 0.
        return None, None, None, *(gradient * factor for gradient in ctx.gradients)
