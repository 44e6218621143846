"""The shapes of the schedules. Each gives the factor on the base lr at time t."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import torch

from trainlib.arguments import check_options, convert, parameters
from trainlib.distributed.unwrapping import optimizers_in
from trainlib.errors import UserError
from trainlib.intervals import Interval, parse_interval, to_steps

Curve = Callable[[int], float]


@dataclass
class Frame:
    """What a curve is drawn in. Time is in steps, or in whole epochs with `by_epoch`."""

    lr: float
    total_steps: int
    steps_per_epoch: int | None
    by_epoch: bool

    @property
    def tick(self) -> int:
        """Steps in one unit of time."""
        return (self.steps_per_epoch or 1) if self.by_epoch else 1

    @property
    def length(self) -> int:
        return -(-self.total_steps // self.tick)

    def time(self, length: Interval) -> Fraction:
        if self.by_epoch and parse_interval(length)[1] == "step":
            raise UserError(f"scheduler: with by_epoch, write {length}ep: a bare number is steps.")
        return to_steps(length, self.total_steps, self.steps_per_epoch) / self.tick

    def falling(self, shape: Callable[[float], float], min_lr: float) -> Curve:
        """From 1 to `min_lr`, along a shape that takes the share of the run that is over."""
        if not 0 <= min_lr <= self.lr:
            raise UserError(f"scheduler.min_lr must lie between 0 and the lr, {self.lr}.")
        floor, length = min_lr / self.lr if min_lr else 0.0, self.length
        return lambda t: floor + (1 - floor) * shape(min(t / length, 1.0))


def constant(frame: Frame) -> Curve:
    return lambda t: 1.0


def step(
    frame: Frame,
    step_size: Interval | None = None,
    milestones: Sequence[Interval] | None = None,
    gamma: float = 0.1,
) -> Curve:
    if milestones is not None and step_size is None:
        times = [math.ceil(frame.time(milestone)) for milestone in milestones]
        return lambda t: gamma ** sum(t >= time for time in times)
    if milestones is None and step_size is not None and (size := frame.time(step_size)):
        return lambda t: gamma ** (t * size.denominator // size.numerator)
    raise UserError("The step schedule takes either scheduler.step_size (above 0) or milestones.")


def exp(frame: Frame, gamma: float) -> Curve:
    return lambda t: gamma**t


def inv(frame: Frame, gamma: float, power: float = 1.0) -> Curve:
    return lambda t: math.pow(1 + gamma * t, -power)


def poly(frame: Frame, power: float = 1.0, min_lr: float = 0.0) -> Curve:
    return frame.falling(lambda x: math.pow(1 - x, power), min_lr)


def linear(frame: Frame, min_lr: float = 0.0) -> Curve:
    return frame.falling(lambda x: 1 - x, min_lr)


def cosine(frame: Frame, min_lr: float = 0.0) -> Curve:
    return frame.falling(lambda x: (1 + math.cos(math.pi * x)) / 2, min_lr)


def wsd(frame: Frame, decay: Interval = "20%", min_lr: float = 0.0) -> Curve:
    """Warm-up, stable, decay: constant, and linear over the last `decay` of the run."""
    share = float(frame.time(decay) / frame.length)
    if not 0 < share <= 1:
        raise UserError("scheduler.decay must be above 0, and no longer than the run.")
    return frame.falling(lambda x: min(1.0, (1 - x) / share), min_lr)


CURVES: dict[str, Callable[..., Curve]] = {
    curve.__name__: curve for curve in (constant, step, exp, inv, poly, linear, cosine, wsd)
}


# The factor at the share x of the warm-up, which starts from r.
_WARMUPS: dict[str, Callable[[float, float], float]] = {
    "constant": lambda r, x: r,
    "linear": lambda r, x: r + (1 - r) * x,
    "exp": lambda r, x: math.pow(r, 1 - x),
}


def warmup_curve(steps: int, shape: str, start: float) -> Curve:
    """The warm-up's own factor. Its time is always in steps."""
    ramp = _WARMUPS[convert(shape, Literal["constant", "linear", "exp"], "scheduler.warmup_type")]
    start = convert(start, float, "scheduler.warmup_factor")
    if not 0 <= start <= 1 or (shape == "exp" and not start):
        raise UserError("scheduler.warmup_factor must lie between 0 and 1, and above 0 for exp.")
    return lambda t: ramp(start, t / steps) if t < steps else 1.0


class TorchCurve:
    """The curve of a `torch.optim.lr_scheduler` class, which runs on a stand-in optimizer.

    So the real groups keep their ratios and multiplier, and a resume can change the settings.
    """

    def __init__(
        self,
        cls: Any,
        frame: Frame,
        optimizer: torch.optim.Optimizer,
        options: dict[str, Any],
        also: Sequence[str],
    ) -> None:
        named = parameters(cls)[0]
        for name in named.keys() & {"T_max", "total_steps"}:
            options.setdefault(name, frame.length)
        if issubclass(cls, torch.optim.lr_scheduler.OneCycleLR):
            options.setdefault("max_lr", frame.lr)

        def in_ticks(value: Any) -> Any:
            if isinstance(value, list):
                return [in_ticks(item) for item in value]
            is_length = (
                isinstance(value, str) and value[:1].isdigit() and value.endswith(("ep", "%"))
            )
            return math.ceil(frame.time(value)) if is_length else value

        options = {name: in_ticks(value) for name, value in options.items()}
        self._options = check_options(cls, options, "scheduler", supplied=["optimizer"], also=also)
        self._cls, self._frame, self._optimizer = cls, frame, optimizer
        defaults = next(iter(optimizers_in(optimizer).values())).defaults
        self._momentum = {k: v for k, v in defaults.items() if k in ("momentum", "betas")}
        self._restart()

    def _restart(self) -> None:
        defaults: dict[str, Any] = {"lr": self._frame.lr, **self._momentum}
        self._stand_in = torch.optim.Optimizer([torch.zeros(())], defaults)
        try:
            self._scheduler = self._cls(self._stand_in, **self._options)
        except ValueError as error:
            raise UserError(f"scheduler: {error}") from None
        self._time = 0

    def peek(self, t: int) -> float:
        """Return the rate at time t without stepping there, or 1 if the class has no formula."""
        # A subclass may take another course than its parent's formula, so that one does not count.
        formula = vars(self._cls).get("_get_closed_form_lr")
        if formula is None:
            return 1.0
        scheduler = copy.copy(self._scheduler)
        scheduler.last_epoch = t
        rate: float = formula(scheduler)[0]
        return rate

    def __call__(self, t: int) -> float:
        t = min(t, self._frame.length - 1)  # OneCycleLR refuses to go on after the end.
        if t < self._time:
            self._restart()
        for time in range(self._time, t):
            # At its first step, torch warns that the stand-in itself has not stepped.
            with warnings.catch_warnings(action="ignore") if time == 0 else nullcontext():
                self._scheduler.step()
        self._time, stand_in = t, self._stand_in.param_groups[0]
        if getattr(self._scheduler, "cycle_momentum", False):
            momentum = stand_in["betas"][0] if "betas" in stand_in else stand_in["momentum"]
            for group in self._optimizer.param_groups:  # As torch does, whichever each one has.
                if "betas" in group:
                    group["betas"] = (momentum, *group["betas"][1:])
                elif "momentum" in group:
                    group["momentum"] = momentum
        return float(stand_in["lr"] / self._frame.lr)


def collapses(curve: Curve, length: int) -> bool:
    """Return whether a curve is below a millionth of its start from the middle of the run on.

    Three points tell, since all formulas are monotonic but CosineAnnealingLR's. If that one is at
    its lowest in the middle, it is back at its peak at the end.
    """
    rate_at = getattr(curve, "peek", curve)
    middle = (length - 1) // 2
    try:
        return max(rate_at(middle), rate_at(2 * middle)) < 1e-6 * rate_at(0)
    except OverflowError:  # It rises without bounds, as in a search for the rate.
        return False
