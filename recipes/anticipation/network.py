"""The transformer that redraws hidden frames, and the classifiers that read them."""

from typing import Any

import torch
from torch import Tensor, nn

from trainlib import Progress

from .curriculum import Curriculum


class Classifier(nn.Linear):
    counts: Tensor  # How often each class occurs in training.

    def __init__(self, features: int, counts: list[int]) -> None:
        super().__init__(features, len(counts))
        self.register_buffer("counts", torch.tensor(counts).float(), persistent=False)


class Anticipator(nn.Module):
    """`embed` and `layers` are those of the frame_order recipe, so `init_from` finds them."""

    def __init__(
        self,
        info: dict[str, Any],
        width: int,
        layers: int,
        heads: int,
        dropout: float,
        curriculum: Curriculum | None,
    ) -> None:
        super().__init__()
        self.observed, self.gap, self.action = info["observed"], info["gap"], info["action"]
        self.embed = nn.Linear(info["features"], width)
        self.layers = nn.Sequential()
        for _ in range(layers):
            self.layers.append(
                nn.TransformerEncoderLayer(
                    width, heads, 4 * width, dropout, "gelu", batch_first=True, norm_first=True
                )
            )
        # Zeros, so that at first a pre-trained transformer works as it was trained to.
        frames = self.observed + self.gap + self.action
        self.position_codes = nn.Parameter(torch.zeros(frames, width))
        self.redraw = nn.Linear(width, info["features"])
        self.classifiers: Any = nn.ModuleDict(
            {name: Classifier(info["features"], counts) for name, counts in info["counts"].items()}
        )
        self.curriculum = curriculum

    def visible(self, samples: int, in_gap: Tensor | None = None) -> Tensor:
        """(B, T): the observed frames, and those of the gap that `in_gap` (B, gap) shows."""
        places = torch.arange(len(self.position_codes), device=self.position_codes.device)
        visible: Tensor = (places < self.observed).repeat(samples, 1)
        if in_gap is not None:
            visible[:, self.observed : self.observed + self.gap] = in_gap
        return visible

    def forward(self, frames: Tensor, visible: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """(B, T, D), (B, T) -> all frames redrawn, and the logits of action, verb and noun."""
        tokens = self.embed(frames.where(visible[..., None], 0)) + self.position_codes
        redrawn = self.redraw(self.layers(tokens))
        action = redrawn[:, -self.action :]
        return redrawn, {name: each(action).sum(1) for name, each in self.classifiers.items()}

    def on_epoch_before(self, progress: Progress) -> None:
        if self.curriculum:
            if progress.step == 0:  # `init_from` may have brought another run's easiness.
                self.curriculum.restart()
            self.curriculum.roll()

    def on_step_after(self, outputs: dict[str, Any]) -> None:
        if self.curriculum and "error" in outputs:  # A step that is left out has none.
            self.curriculum.update(outputs)
