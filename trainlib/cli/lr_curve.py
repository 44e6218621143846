"""The losses of a range test, and the rate that they suggest."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

DIVERGED = "the loss diverged"
_REACH = 5  # The smoothed loss is a mean over this many steps to either side.
WINDOW = 2 * _REACH + 1
# The rate of the lowest loss is close to where training breaks down, so the suggestion lies below.
_MARGIN = 2.0
_CLEAR_FALL = 5.0  # In standard errors. The lowest of many noisy means is some 3 below by chance.


class NoSuggestion(Exception):
    """Why the curve supports none."""


@dataclass
class Curve:
    """The rate and the training loss of each step. Losses may be negative."""

    rates: list[float]
    losses: list[float]

    def add(self, rate: float, loss: float) -> None:
        self.rates.append(rate)
        self.losses.append(loss)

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

    def suggest(self, *, has_diverged: bool) -> float:
        """Half the rate at which the smoothed loss is lowest."""
        if len(self.losses) < 2 * WINDOW:
            raise NoSuggestion(f"{len(self.losses)} steps are too few. Try a lower --min-lr.")
        smooth = self.smoothed()
        lowest = int(smooth.argmin())
        # How batches scatter, from the differences between neighbours, which a slow fall leaves be.
        scatter = np.diff(self.losses[: max(lowest, 2 * WINDOW)]).std() / math.sqrt(2)
        start = self.losses[: max(lowest // 4, WINDOW)]
        error = scatter * math.sqrt(1 / len(start) + 1 / WINDOW)
        if np.mean(start) - smooth[lowest] <= _CLEAR_FALL * error:
            raise NoSuggestion(
                "the loss never falls by more than its noise. Try a larger train.batch_size, more "
                "--steps or another range, or see whether the model can overfit one batch."
            )
        if lowest >= len(smooth) - _REACH - 1 and not has_diverged:
            raise NoSuggestion("the loss is still falling at the end. Try a higher --max-lr.")
        return float(f"{self.rates[lowest] / _MARGIN:.2g}")
