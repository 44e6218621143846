"""The one notation for intervals and lengths: 500 (steps), 2ep, 10%, and by the clock 15min."""

import re
from fractions import Fraction
from functools import lru_cache

from trainlib.errors import UserError

Interval = int | str

_SECONDS_PER_UNIT = {"s": 1, "min": 60, "h": 3600}
# A number, such as 2, 0.5 or 1e5, and then a unit or none.
_NOTATION = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*(ep|%|s|min|h|)")


@lru_cache(maxsize=256, typed=True)
def parse_interval(interval: Interval) -> tuple[Fraction, str]:
    """Return an interval's amount and unit: "step", "ep", "%" or, for any time, "s"."""
    match = _NOTATION.fullmatch(str(interval).strip().lower().replace("_", ""))
    if match:
        amount = Fraction(match[1])
        unit = match[2]
        if unit in _SECONDS_PER_UNIT:
            return amount * _SECONDS_PER_UNIT[unit], "s"
        if unit:
            return amount, unit
        if amount.denominator == 1:
            return amount, "step"
    raise UserError(
        f"{interval!r} is not an interval. Write whole steps (500), epochs (2ep), "
        "a share of the run (10%) or a time (90s, 15min, 2h)."
    )


def to_seconds(interval: Interval, name: str) -> float:
    """Return the interval in seconds. If it is not a time, raise an error that says `name`."""
    amount, unit = parse_interval(interval)
    if unit != "s" or not amount:
        raise UserError(f"The {name} must be a time such as 90s or 30min, not {interval!r}.")
    return float(amount)


def to_steps(interval: Interval, total_steps: int | None, steps_per_epoch: int | None) -> Fraction:
    """Return the interval in steps, unrounded: half an epoch of 13 steps is 13/2."""
    amount, unit = parse_interval(interval)
    if unit == "step":
        return amount
    if unit == "ep" and steps_per_epoch is not None:
        return amount * steps_per_epoch
    if unit == "%" and total_steps is not None:
        return amount * total_steps / 100
    unknown = {"ep": "steps_per_epoch", "%": "total_steps", "s": "a step's duration"}[unit]
    raise UserError(f"{interval!r} cannot be counted in steps here: {unknown} is not known.")
