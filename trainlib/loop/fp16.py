"""Stop a step function from updating the weights with gradients that are still scaled.

In fp16, `accelerator.backward` multiplies the loss by the loss scale, and only the scaler divides
the gradients again. A plain `optimizer.step()` after it would silently use gradients that are
thousands of times too large. Noticing that takes two unusual means, both only while a loop runs:

- The scaler's methods are wrapped. A `GradScaler` has no hooks and keeps no record of the losses
  that it has scaled, and an optimizer whose loss was not scaled must be free to step. The object
  cannot be swapped for a subclass, since prepared optimizers hold references to it.
- The optimizer hook is global. A step function may step an optimizer that the loop was not given,
  or one that is hidden inside a wrapper.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainlib.distributed.unwrapping import parameters_of
from trainlib.errors import UserError
from trainlib.loop.graph import leaf_tensors

_WRAPPED_METHODS = ("scale", "unscale_", "step", "update")


@contextmanager
def refusing_scaled_gradients(scaler: GradScaler | None) -> Iterator[None]:
    """Make any optimizer raise, inside this context, if it is to step with scaled gradients."""
    if scaler is None or "scale" in vars(scaler):  # No fp16, or an outer loop checks already.
        yield
        return
    recorder = _ScalerRecorder(scaler)
    for name in _WRAPPED_METHODS:
        setattr(scaler, name, getattr(recorder, name))  # This shadows the class's method.
    try:
        with register_optimizer_step_pre_hook(recorder.check_optimizer):
            yield
    finally:
        for name in _WRAPPED_METHODS:
            delattr(scaler, name)


class _ScalerRecorder:
    """Passes calls on to a scaler, and records what it has scaled and unscaled since `update`."""

    def __init__(self, scaler: GradScaler) -> None:
        self._scale = scaler.scale
        self._unscale = scaler.unscale_
        self._step = scaler.step
        self._update = scaler.update
        self._scaled_losses: list[Tensor] = []
        self._unscaled_optimizers: list[Optimizer] = []

    def scale(self, outputs: Tensor | Iterable[Tensor]) -> Tensor | Iterable[Tensor]:
        if isinstance(outputs, Tensor):
            self._scaled_losses.append(outputs)
        return self._scale(outputs)

    def unscale_(self, optimizer: Optimizer) -> None:
        self._unscaled_optimizers.append(optimizer)
        self._unscale(optimizer)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> float | None:
        self._unscaled_optimizers.append(optimizer)  # A fused one unscales within its own step.
        return self._step(optimizer, *args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        self._scaled_losses = []
        self._unscaled_optimizers = []
        self._update(new_scale)

    def check_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        """Raise if a scaled loss reaches a parameter of the optimizer that was not unscaled."""
        if optimizer in self._unscaled_optimizers:  # The usual case needs no walk of the graph.
            return
        # Compare parameters, since an optimizer that was unscaled may step another inside it.
        still_scaled = set(leaf_tensors(*self._scaled_losses))
        for unscaled in self._unscaled_optimizers:
            still_scaled.difference_update(parameters_of(unscaled))
        if still_scaled.intersection(parameters_of(optimizer)):
            raise UserError(
                "In fp16 the loss is scaled up before backward, and this optimizer would step with "
                "the scaled gradients. Pass it through accelerator.prepare, or use trainlib.Step."
            )
