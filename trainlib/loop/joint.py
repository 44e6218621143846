"""A loss over the whole global batch, with the activations of one micro-batch at a time.

The loss needs all samples' features before any backward pass. A process with several micro-batches
therefore first computes their features without gradients. Each real pass then computes its features
again, with the same draws, and the whole loss, in which only its own rows carry gradients.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn

from trainlib.data.batches import GlobalBatch, MicroBatch
from trainlib.data.nests import copy_nest
from trainlib.distributed.launcher import is_main
from trainlib.errors import UserError
from trainlib.loop.looking import remember_buffers
from trainlib.loop.losses import split_result
from trainlib.loop.samples import Columns, gather_parts, join, per_sample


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
    """The passes of one step. The step weights each by its share of the samples, as any other."""

    def __init__(self, joint: JointLoss, batch: GlobalBatch, device: torch.device) -> None:
        self._joint, self._batch, self._device = joint, batch, device
        self._own: dict[int, Columns] = {}  # This process's features, by micro-batch.
        self._all: dict[int, Columns] = {}

    @contextmanager
    def running(self, micro: MicroBatch, *, ahead: bool) -> Iterator[None]:
        """Inside, the joint loss is this micro-batch's pass."""

        def run(model: nn.Module, data: Any) -> Any:
            features = self._joint.features_of(model, data, micro.samples)
            if micro.samples and micro.number in self._own and not ahead:
                self._check_repeat(features, self._own[micro.number])
            elif micro.samples:  # Copies, since a view would keep a whole activation alive.
                self._own[micro.number] = copy_nest(per_sample(features, micro.samples))
            if ahead:
                return {"loss": torch.zeros((), device=self._device)}
            if micro.number != max(self._own, default=None):  # The loss changes buffers only once.
                afterwards.callback(remember_buffers(model))
            return self._whole_loss(model, micro, features)

        # Compiled without gradients, it would be another graph, which may draw otherwise.
        with_gradients = torch.set_grad_enabled(not ahead or self._joint.is_compiled)
        with with_gradients, ExitStack() as afterwards:
            afterwards.callback(setattr, self._joint, "current_pass", None)
            self._joint.current_pass = run
            yield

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

    def _whole_loss(self, model: nn.Module, micro: MicroBatch, features: Columns) -> Any:
        self._all = self._all or gather_parts(self._own, self._device)
        if micro.samples:  # No other pass sends these rows a gradient, so undo the step's weight.
            factor = self._batch.samples / micro.samples
            live = {micro.number: {k: _with_gradient_times(v, factor) for k, v in features.items()}}
        else:  # A filler adds no rows, and its backward pass goes the way of the others'.
            live = {-1: {name: value[:0] for name, value in features.items()}}
        whole = join_features(self._all | live)
        self._batch.reseed("joint", self._device)  # Alike in all passes, on all processes.
        loss, monitors, outputs = split_result(self._joint.loss(model, dict(whole)))
        if self._batch.outputs is not None and is_main():  # One process hands in all of them.
            columns = per_sample(whole | outputs, len(next(iter(whole.values()))))
            self._batch.outputs[self._batch.number] = convert_to_fp32(columns)
        return {**outputs, **monitors, "loss": loss}


def _has_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _with_gradient_times(value: Any, factor: float) -> Any:
    """A view whose gradient is multiplied on its way back, where the value's other uses are not."""
    if not _has_gradient(value):
        return value
    view = value.view_as(value)
    view.register_hook(lambda gradient: None if gradient is None else gradient * factor)
    return view
