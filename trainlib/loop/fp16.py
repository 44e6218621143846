"""Stop a step function from updating the weights with gradients that are still scaled."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainlib.errors import UserError
from trainlib.loop.losses import leaves_of


class _WatchedScaler:
    """Stands in for a scaler's methods, since a scaler does not tell what it has done."""

    def __init__(self, scaler: GradScaler) -> None:
        self._scale, self._unscale = scaler.scale, scaler.unscale_
        self._step, self._update = scaler.step, scaler.update
        self._scaled_losses: list[Tensor] = []
        self._unscaled: list[Optimizer] = []

    def scale(self, outputs: Any) -> Any:
        if isinstance(outputs, Tensor):
            self._scaled_losses.append(outputs)
        return self._scale(outputs)

    def unscale_(self, optimizer: Optimizer) -> None:
        self._unscaled.append(optimizer)
        self._unscale(optimizer)

    def step(self, optimizer: Optimizer, *arguments: Any, **keywords: Any) -> Any:
        self._unscaled.append(optimizer)
        return self._step(optimizer, *arguments, **keywords)

    def update(self, new_scale: Any = None) -> None:
        self._scaled_losses, self._unscaled = [], []
        self._update(new_scale)

    def check(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer in self._unscaled:
            return
        # By parameter, since an optimizer may step through another one inside it.
        scaled = {id(leaf) for leaf in leaves_of(*self._scaled_losses)}
        if (scaled & _ids(optimizer)).difference(*map(_ids, self._unscaled)):
            raise UserError(
                "In fp16 the loss is scaled up before backward, and this optimizer would step with "
                "the scaled gradients. Pass it through accelerator.prepare, or use trainlib.Step."
            )


def _ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


@contextmanager
def refusing_scaled_gradients(scaler: GradScaler | None) -> Iterator[None]:
    """Inside, an optimizer raises if it is about to step with gradients that are still scaled.

    `accelerator.backward` scales the loss, and only an optimizer that Accelerate has prepared
    undoes that.
    """
    if scaler is None:
        yield
        return
    watched = _WatchedScaler(scaler)
    methods = {name: getattr(watched, name) for name in ("scale", "unscale_", "step", "update")}
    with patch.multiple(scaler, **methods), register_optimizer_step_pre_hook(watched.check):
        yield
