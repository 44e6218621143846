"""Input, prediction and truth, side by side."""

from pathlib import Path

import matplotlib
import torch
from matplotlib.figure import Figure
from torch import Tensor


@matplotlib.rc_context({"font.size": 8})
def draw_depths(views: list[tuple[Tensor, Tensor, Tensor | None]], file: Path) -> None:
    """Each view is an image, a depth and maybe a true depth. All share one colour scale."""
    truths = [truth[truth > 0] for _, _, truth in views if truth is not None]
    known = torch.cat(truths or [depth.flatten() for _, depth, _ in views]).float()
    low, high = known[:: len(known) // 10**6 + 1].quantile(torch.tensor([0.02, 0.95])).tolist()
    titles = ["Input", "Prediction", "Truth"][: 3 if truths else 2]
    height, width = views[0][0].shape[1:]
    inches = 1.5 * max(1, width / height / 1.5)  # For each view. A wide one gets more.
    size = inches * len(views) + 0.8, inches * len(titles) * height / width + 0.1
    figure = Figure(figsize=size, layout="compressed")
    panels = figure.subplots(len(titles), len(views), squeeze=False)
    colours = matplotlib.colormaps["magma_r"].with_extremes(bad="0.8")  # Grey is unknown.
    frame = (0, width, height, 0)
    for column, (image, *depths) in zip(panels.T, views, strict=True):
        column[0].imshow(image.movedim(0, -1).numpy(), extent=frame)
        for axes, depth in zip(column[1:], depths, strict=False):
            assert depth is not None
            values = depth.where(depth > 0, torch.nan).numpy()
            shading = axes.imshow(values, cmap=colours, vmin=low, vmax=high, extent=frame)
    for axes in panels.flat:
        axes.set(xticks=[], yticks=[])
    for axes, title in zip(panels[:, 0], titles, strict=True):
        axes.set_ylabel(title)
    figure.colorbar(shading, ax=panels[1:], label="Depth", extend="both")
    figure.savefig(file, dpi=150)
