"""The one notation for intervals and lengths: 500 (steps), 2ep, 10%, and by the clock 15min."""

import re
from fractions import Fraction
from functools import lru_cache

from trainlib.errors import UserError

Interval = int | str

_SECONDS = {"s": 1, "min": 60, "h": 3600}
_NOTATION = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*(ep|%|s|min|h|)")


@lru_cache(maxsize=256, typed=True)
def parse_interval(interval: Interval) -> tuple[Fraction, str]:
    """The amount and its unit: "step", "ep", "%" or "s"."""
    match = _NOTATION.fullmatch(str(interval).strip().lower().replace("_", ""))
    if match is None or (not match[2] and Fraction(match[1]).denominator != 1):
        raise UserError(
            f"{interval!r} is not an interval. Write whole steps (500), epochs (2ep), "
            "a share of the run (10%) or a time (90s, 15min, 2h)."
        )
    amount, unit = Fraction(match[1]), match[2] or "step"
    return (amount * _SECONDS[unit], "s") if unit in _SECONDS else (amount, unit)


def to_seconds(interval: Interval) -> float | None:
    """The interval in seconds, or None if it does not go by the clock."""
    amount, unit = parse_interval(interval)
    return float(amount) if unit == "s" else None


def to_steps(interval: Interval, total_steps: int | None, steps_per_epoch: int | None) -> Fraction:
    """The interval in steps, unrounded: half an epoch of 13 steps is 13/2."""
    amount, unit = parse_interval(interval)
    if unit == "step":
        return amount
    if unit == "ep" and steps_per_epoch is not None:
        return amount * steps_per_epoch
    if unit == "%" and total_steps is not None:
        return amount * total_steps / 100
    unknown = {"ep": "steps_per_epoch", "%": "total_steps", "s": "a step's duration"}[unit]
    raise UserError(f"{interval!r} cannot be counted in steps here: {unknown} is not known.")
