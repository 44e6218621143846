"""The shapes of the schedules. Each curve maps the time t to a factor on the base rate.

The functions in `CURVES` build them, and their parameters are the settings `scheduler.*`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Literal

from trainlib.arguments import convert
from trainlib.errors import UserError
from trainlib.intervals import Interval, parse_interval, to_steps

Curve = Callable[[int], float]

# The settings that every type of schedule has, for the hint after a misspelt one.
SHARED_OPTIONS = ("type", "by_epoch", "warmup", "warmup_type", "warmup_factor")


@dataclass
class Timeline:
    """The run that a curve is built for. Its unit of time is a step, or an epoch if `by_epoch`."""

    base_lr: float
    total_steps: int
    steps_per_epoch: int | None
    by_epoch: bool

    @cached_property
    def steps_per_unit(self) -> int:
        return (self.steps_per_epoch or 1) if self.by_epoch else 1

    @property
    def length(self) -> int:
        """The run's length in units of time. A last, partial epoch counts as one."""
        return math.ceil(self.total_steps / self.steps_per_unit)

    def to_units(self, interval: Interval) -> Fraction:
        """Return an interval such as 500, "2ep" or "10%" in units of time, unrounded."""
        if self.by_epoch and parse_interval(interval)[1] == "step":
            raise UserError(
                f"scheduler: with by_epoch, write {interval}ep: a bare number is steps."
            )
        return to_steps(interval, self.total_steps, self.steps_per_epoch) / self.steps_per_unit


def _decay_to(min_lr: float, timeline: Timeline, shape: Callable[[float], float]) -> Curve:
    """Return a curve that falls from the base rate to `min_lr` over the run, and stays there.

    `shape` takes the completed share of the run, from 0 to 1, and falls from 1 to 0.
    """
    if not 0 <= min_lr <= timeline.base_lr:
        raise UserError(f"scheduler.min_lr must lie between 0 and the lr, {timeline.base_lr}.")
    floor = min_lr / timeline.base_lr if min_lr else 0.0  # The base rate may be 0 too.
    length = timeline.length
    return lambda t: floor + (1 - floor) * shape(min(t / length, 1.0))


def constant(timeline: Timeline) -> Curve:
    return lambda t: 1.0


def step(
    timeline: Timeline,
    step_size: Interval | None = None,
    milestones: Sequence[Interval] | None = None,
    gamma: float = 0.1,
) -> Curve:
    """Return a curve that is multiplied by `gamma` after each `step_size`, or at each milestone."""
    if milestones is not None and step_size is None:
        times = [math.ceil(timeline.to_units(milestone)) for milestone in milestones]
        return lambda t: gamma ** sum(t >= time for time in times)
    if milestones is None and step_size is not None:
        size = timeline.to_units(step_size)
        if size:  # The exponent is t // size, without a Fraction's slow arithmetic at each step.
            return lambda t: gamma ** (t * size.denominator // size.numerator)
    raise UserError("The step schedule takes either scheduler.step_size (above 0) or milestones.")


def exp(timeline: Timeline, gamma: float) -> Curve:
    return lambda t: gamma**t


def inv(timeline: Timeline, gamma: float, power: float = 1.0) -> Curve:
    return lambda t: math.pow(1 + gamma * t, -power)


def poly(timeline: Timeline, power: float = 1.0, min_lr: float = 0.0) -> Curve:
    return _decay_to(min_lr, timeline, lambda x: math.pow(1 - x, power))


def linear(timeline: Timeline, min_lr: float = 0.0) -> Curve:
    return poly(timeline, min_lr=min_lr)


def cosine(timeline: Timeline, min_lr: float = 0.0) -> Curve:
    return _decay_to(min_lr, timeline, lambda x: (1 + math.cos(math.pi * x)) / 2)


def wsd(timeline: Timeline, decay: Interval = "20%", min_lr: float = 0.0) -> Curve:
    """Return the warmup-stable-decay curve: constant, then linear over the run's last `decay`."""
    decay_share = float(timeline.to_units(decay) / timeline.length)
    if not 0 < decay_share <= 1:
        raise UserError("scheduler.decay must be above 0, and no longer than the run.")
    return _decay_to(min_lr, timeline, lambda x: min(1.0, (1 - x) / decay_share))


CURVES: dict[str, Callable[..., Curve]] = {
    build.__name__: build for build in (constant, step, exp, inv, poly, linear, cosine, wsd)
}


# The warm-up's factor once the share x of it is over.
_WARMUP_SHAPES: dict[str, Callable[[float, float], float]] = {
    "constant": lambda start, x: start,
    "linear": lambda start, x: start + (1 - start) * x,
    "exp": lambda start, x: math.pow(start, 1 - x),
}


def warmup_curve(steps: int, shape: str, start: float) -> Curve:
    """Return the warm-up's factor, which is `start` at first and 1 from `steps` on.

    Its time is always in steps, also with `by_epoch`.
    """
    shape = convert(shape, Literal["constant", "linear", "exp"], "scheduler.warmup_type")
    start = convert(start, float, "scheduler.warmup_factor")
    if not 0 <= start <= 1 or (shape == "exp" and not start):
        raise UserError("scheduler.warmup_factor must lie between 0 and 1, and above 0 for exp.")
    ramp = _WARMUP_SHAPES[shape]
    return lambda t: ramp(start, t / steps) if t < steps else 1.0


def collapses(curve: Curve, length: int) -> bool:
    """Return whether a curve is below a millionth of its start from the middle of the run on.

    Three points tell, since all formulas are monotonic but CosineAnnealingLR's. If that one is at
    its lowest in the middle, it is back at its peak at the end.
    """
    rate_at = getattr(curve, "peek", curve)  # A `TorchCurve` would step all the way there.
    middle = (length - 1) // 2
    try:
        return max(rate_at(middle), rate_at(2 * middle)) < 1e-6 * rate_at(0)
    except OverflowError:  # It rises without bounds, as in a learning rate range test.
        return False
