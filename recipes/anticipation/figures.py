"""One sample as it is and as the model redraws it, its likeliest actions, and the easiness."""

from pathlib import Path
from typing import Any

import matplotlib
import torch
from matplotlib.figure import Figure
from torch import Tensor


@matplotlib.rc_context({"font.size": 8, "text.parse_math": False})
def draw_sample(
    sample: dict[str, Any],
    redrawn: Tensor,
    chances: Tensor,
    easiness: Tensor | None,
    info: dict[str, Any],
    file: Path,
) -> None:
    frames, observed = sample["frames"], info["observed"]
    figure = Figure(figsize=(9, 3), layout="constrained")
    panels = figure.subplot_mosaic("TAE;RAE", width_ratios=[2, 1, 1])

    low, high = frames.min().item(), frames.max().item()
    completed = torch.cat([frames[:observed], redrawn[observed:]])
    span = (-observed - info["gap"], info["action"], frames.shape[1], 0)
    for key, title, values in (("T", "True", frames), ("R", "Redrawn", completed)):
        panels[key].imshow(values.T.numpy(), aspect="auto", vmin=low, vmax=high, extent=span)
        panels[key].axvline(-info["gap"], color="white")
        panels[key].set(ylabel=title, yticks=[])
    panels["T"].set_title(f"Features of {sample['video']}, hidden from the white line on")
    panels["R"].set_xlabel("Frames from the action's start")

    best = chances.argsort(descending=True)[:5].tolist()
    colours = ["tab:green" if each == sample["action"] else "0.6" for each in best]
    panels["A"].barh(range(len(best)), chances[best].tolist(), color=colours)
    panels["A"].set_yticks(range(len(best)), [info["classes"]["action"][each] for each in best])
    panels["A"].set(title="Likeliest actions (green is true)", xlabel="Probability")
    panels["A"].invert_yaxis()

    if easiness is None:
        panels["E"].set_visible(False)
    else:
        panels["E"].hist(easiness.numpy(), bins=25, range=(0, 1))
        panels["E"].set(title="Training samples", xlabel="Easiness")
    figure.savefig(file, dpi=150)
