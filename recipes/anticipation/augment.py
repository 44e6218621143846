"""Random changes to a training sample. A few hundred segments are soon memorised without them."""

from dataclasses import dataclass

import numpy as np

from trainlib import UserError


@dataclass(frozen=True)
class Augment:
    noise: float = 0.0
    bias: float = 0.0
    stretch: float = 1.0

    def __post_init__(self) -> None:
        if not (self.noise >= 0 and self.bias >= 0 and self.stretch >= 1):
            raise UserError("data.noise and data.bias must be at least 0, and stretch at least 1.")

    def steps(self, observed: int, gap: int, action: int) -> np.ndarray:
        """The frames' places, counted from the action's start. The last observed one stays put."""
        speed = self.stretch ** np.random.uniform(-1, 1)
        back = np.round(np.arange(observed)[::-1] * speed)
        return np.concatenate([-gap - 1 - back, np.arange(-gap, action)])

    def frames(self, frames: np.ndarray, action: int) -> np.ndarray:
        """(T, D). The action's frames are only ever targets, so they get no noise."""
        if self.noise:
            frames[:-action] += np.random.normal(0, self.noise, frames[:-action].shape)
        if self.bias:
            frames += np.random.normal(0, self.bias, frames.shape[1])
        return frames
