"""The learning rate as a function of the step."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim import Optimizer, lr_scheduler

from trainlib.arguments import check_options, convert, find_class
from trainlib.curves import CURVES, Curve, Frame, TorchCurve, constant
from trainlib.errors import UserError
from trainlib.intervals import Interval, to_steps
from trainlib.processes import gather
from trainlib.rates import base_rate, scale_lr, set_multiplier

log = logging.getLogger("trainlib")

_SHARED_OPTIONS = ("type", "by_epoch", "warmup", "warmup_type", "warmup_factor")
_WARMUPS: dict[str, Callable[[float, float], float]] = {
    "constant": lambda r, x: r,
    "linear": lambda r, x: r + (1 - r) * x,
    "exp": lambda r, x: math.pow(r, 1 - x),
}


@dataclass
class Plateau:
    """Scale the lr by `factor` once more than `patience` validations in a row bring no gain."""

    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4  # A gain must be this share of the best value.
    min_lr: float = 0.0


class Schedule:
    """What `build_scheduler` returns. Call `step` after each optimizer step."""

    def __init__(self, optimizer: Optimizer, factor: Curve, plateau: Plateau | None) -> None:
        self.optimizer, self.factor, self.plateau = optimizer, factor, plateau
        # Not saved: on resume the base rates come from the settings, which may have changed.
        self._base = [g.setdefault("initial_lr", float(g["lr"])) for g in optimizer.param_groups]
        self._best: float | None = None
        self._stale = 0
        self.jump(0)

    def jump(self, step: int) -> None:
        """Set the rates for the step that follows `step` completed ones."""
        self._step, factor = step, self.factor(step)
        groups = self.optimizer.param_groups
        self._base += [g.setdefault("initial_lr", g["lr"]) for g in groups[len(self._base) :]]
        for group, base in zip(groups, self._base, strict=True):
            group["scheduled_lr"] = base * factor
            group["lr"] = base * factor * group.get("lr_multiplier", 1.0)

    def step(self) -> None:
        self.jump(self._step + 1)

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def observe(self, value: float, *, goal: Literal["min", "max"] = "min") -> None:
        """Show the plateau schedule a result, on all processes. They act on their mean of it."""
        if (plateau := self.plateau) is None:
            return
        values = gather(float(value))
        cost = sum(values) / len(values) * (1 if goal == "min" else -1)
        gained = self._best is None or cost < self._best - plateau.threshold * abs(self._best)
        if gained and math.isfinite(cost):
            self._best, self._stale = cost, 0
        else:
            self._stale += 1
        if self._stale > plateau.patience:
            self._stale, lr = 0, base_rate(self.optimizer.param_groups)
            if lr > plateau.min_lr * (1 + 1e-9):
                scale_lr(self.optimizer, factor := max(plateau.factor, plateau.min_lr / lr))
                log.info(f"The metric is on a plateau: lr falls to {lr * factor:.3g}.")

    def forget(self) -> None:
        """Drop the results seen so far, for when the metric changes."""
        self._best, self._stale = None, 0

    def state_dict(self) -> dict[str, Any]:
        multiplier = self.optimizer.param_groups[0].get("lr_multiplier", 1.0)
        return {
            "step": self._step,
            "multiplier": multiplier,
            "best": self._best,
            "stale": self._stale,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._stale = state["best"], state["stale"]
        set_multiplier(self.optimizer, state["multiplier"])
        self.jump(state["step"])


def build_scheduler(
    optimizer: Optimizer,
    *,
    type: str,
    total_steps: int | None,
    steps_per_epoch: int | None = None,
    by_epoch: bool = False,
    warmup: Interval = 0,
    warmup_type: str = "linear",
    warmup_factor: float = 0.1,
    **options: Any,
) -> Schedule:
    """Schedule all groups by one factor. Do not pass the result to `accelerator.prepare`.

    `type` is constant, step, exp, poly, inv, linear, cosine, wsd, plateau, or a class of
    `torch.optim.lr_scheduler`; `options` are its own: see docs/optimization.md. With `by_epoch` the
    curve moves once an epoch. Over the first `warmup` it is scaled, from `warmup_factor` up to 1.
    """
    by_epoch = convert(by_epoch, bool, "scheduler.by_epoch")
    start = convert(warmup_factor, float, "scheduler.warmup_factor")
    shape = convert(warmup_type, Literal["constant", "linear", "exp"], "scheduler.warmup_type")
    if not total_steps or total_steps < 1 or (by_epoch and not steps_per_epoch):
        raise UserError("A schedule needs total_steps, and with by_epoch also steps_per_epoch.")
    if not 0 <= start <= 1 or (shape == "exp" and not start):
        raise UserError("scheduler.warmup_factor must lie between 0 and 1, and above 0 for exp.")
    warmup = convert(warmup or 0, Interval, "scheduler.warmup")
    warmup_steps, ramp = math.ceil(to_steps(warmup, total_steps, steps_per_epoch)), _WARMUPS[shape]

    lr = base_rate(optimizer.param_groups, "initial_lr")
    frame = Frame(lr, total_steps, steps_per_epoch, by_epoch)
    options = {name: value for name, value in options.items() if value is not None}
    name, plateau, tick = str(type).lower(), None, frame.tick
    if name in ("plateau", "reducelronplateau"):
        plateau = Plateau(**check_options(Plateau, options, "scheduler", also=_SHARED_OPTIONS))
        if not 0 < plateau.factor < 1:
            raise UserError("scheduler.factor must lie between 0 and 1.")
        curve = constant(frame)
    elif name in CURVES:
        checked = check_options(
            CURVES[name], options, "scheduler", supplied=["frame"], also=_SHARED_OPTIONS
        )
        if checked.get("gamma", 0) < 0:
            raise UserError("scheduler.gamma must not be negative.")
        curve = CURVES[name](frame, **checked)
    else:
        base = lr_scheduler.LRScheduler
        cls = find_class(str(type), lr_scheduler, base, "scheduler.type", *CURVES, "plateau")
        curve = TorchCurve(cls, frame, optimizer, options, _SHARED_OPTIONS)

    def factor(step: int) -> float:
        warm = ramp(start, step / warmup_steps) if step < warmup_steps else 1.0
        return curve(step // tick) * warm

    return Schedule(optimizer, factor, plateau)
