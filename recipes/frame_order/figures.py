"""A shuffled clip, and the order that the model puts it in."""

from pathlib import Path

import matplotlib
import torch
from matplotlib.figure import Figure
from torch import Tensor


@matplotlib.rc_context({"font.size": 8})
def draw_order(
    frames: Tensor, positions: Tensor, guesses: Tensor, picture: tuple[int, ...] | None, file: Path
) -> None:
    """Features that are not pixels are drawn as stripes."""
    count = len(frames)
    if picture is None:
        images = ((frames - frames.min()) / (frames.max() - frames.min() + 1e-9))[..., None]
    else:
        images = ((frames + 1) / 2).clamp(0, 1).unflatten(1, picture)
    shape = picture[0] / picture[1] if picture else 1
    figure = Figure(figsize=(0.9 * count + 0.4, 1.8 * shape + 0.8), layout="constrained")
    figure.suptitle("Under each frame: its true place in time (red where the model differs)")
    rows = {"Shuffled": torch.arange(count), "Reordered": guesses.argsort()}
    for panels, (title, order) in zip(figure.subplots(2, count), rows.items(), strict=True):
        for axes, frame in zip(panels, order.tolist(), strict=True):
            aspect = "equal" if picture else "auto"
            axes.imshow(images[frame].numpy(), cmap="gray", vmin=0, vmax=1, aspect=aspect)
            is_wrong = title == "Reordered" and guesses[frame] != positions[frame]
            axes.set(xticks=[], yticks=[])
            axes.set_xlabel(int(positions[frame]) + 1, color="tab:red" if is_wrong else "black")
        panels[0].set_ylabel(title)
    figure.savefig(file, dpi=150)
