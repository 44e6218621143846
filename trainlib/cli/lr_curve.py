"""The losses of a range test, and the rates over which they fall."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_REACH = 5  # The smoothed loss is a mean over this many steps to either side.
WINDOW = 2 * _REACH + 1
_CLEAR_FALL = 5.0  # In standard errors. The lowest of many noisy means is some 3 below by chance.


@dataclass
class Curve:
    """The rate and the training loss of each step. Losses may be negative."""

    rates: list[float]
    losses: list[float]

    @property
    def has_blown_up(self) -> bool:
        """Whether the last few losses all lie far above the first ones."""
        if len(self.losses) < 2 * WINDOW:
            return False
        first = self.losses[:WINDOW]
        scale = max(abs(max(first)), max(first) - min(self.losses))
        return min(self.losses[-_REACH:]) > max(first) + 3 * scale

    def smoothed(self) -> NDArray[np.float64]:
        """Centred, since a running average would lag, and put the valley at too high a rate."""
        steps = range(len(self.losses))
        return np.array([np.mean(self.losses[max(i - _REACH, 0) : i + _REACH + 1]) for i in steps])

    def falling_range(self) -> tuple[float, float] | None:
        """From where the loss has made a quarter of its fall, until it has lost a quarter again."""
        if len(self.losses) < 2 * WINDOW:
            return None
        smooth = self.smoothed()
        lowest = int(smooth.argmin())
        # How batches scatter, from the differences between neighbours, which a slow fall leaves be.
        scatter = np.diff(self.losses[: max(lowest, 2 * WINDOW)]).std() / math.sqrt(2)
        start = self.losses[: max(lowest // 4, WINDOW)]
        error = scatter * math.sqrt(1 / len(start) + 1 / WINDOW)
        if (fall := np.mean(start) - smooth[lowest]) <= _CLEAR_FALL * error:
            return None
        height = (smooth - smooth[lowest]) / fall
        first = max(step for step in range(lowest) if height[step] > 0.75)
        last = next((step - 1 for step in range(lowest, len(smooth)) if height[step] > 0.25), -1)
        return self.rates[first], self.rates[last]
