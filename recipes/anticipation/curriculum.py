"""Each training sample's easiness: the chance that a frame of its gap is shown to the model."""

from typing import Any

import torch
from torch import Tensor, nn

SLOWEST, FASTEST = 1.0, 0.95  # One visit multiplies the easiness by a factor between these.


class Curriculum(nn.Module):
    """Its state is in buffers, so every checkpoint has it.

    Its hooks run on each process with the same random draws and the whole global batch. So all
    processes hold the same easiness, and how many there are changes only the rounding.
    """

    easiness: Tensor
    last_error: Tensor
    dice: Tensor

    def __init__(self, samples: int, gap: int) -> None:
        super().__init__()
        self.register_buffer("easiness", torch.ones(samples))
        self.register_buffer("last_error", torch.zeros(samples))  # 0 before the first visit.
        self.register_buffer("dice", torch.zeros(samples, gap))

    def restart(self) -> None:
        self.easiness.fill_(1)
        self.last_error.zero_()

    def roll(self) -> None:
        """For the whole epoch, so that a sample's draw does not depend on its micro-batch."""
        self.dice.uniform_()

    def shown(self, index: Tensor) -> Tensor:
        """(B,) -> (B, gap): which frames of these samples' gaps are visible in this epoch."""
        return self.dice[index] < self.easiness[index, None]

    def update(self, outputs: dict[str, Any]) -> None:
        """A sample whose error has fallen since its last visit becomes harder."""
        index, error = outputs["index"], outputs["error"]
        before, is_sound = self.last_error[index], error.isfinite()
        factor = (error / before).clamp(FASTEST, SLOWEST).where(is_sound & (before > 0), SLOWEST)
        self.easiness[index] *= factor
        self.last_error[index] = error.where(is_sound, before)
