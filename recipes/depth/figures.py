"""Input, prediction and truth side by side, and the files that mode predict writes."""

from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from trainlib import UserError, read_image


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


def write_depth(disparity: Tensor, photo: Path, stem: Path) -> tuple[Path, Path]:
    """An inverse depth (h, w) becomes a depth map and a coloured picture, at the photo's size."""
    size = read_image(photo).size[::-1] if photo.is_file() else disparity.shape
    nearness = F.interpolate(disparity[None, None], size, mode="bilinear")[0, 0].numpy()
    low, high = np.percentile(disparity.numpy(), [0, 95])
    colours = matplotlib.colormaps["magma"]((nearness - low) / max(high - low, 1e-9), bytes=True)
    depth_file, picture_file = Path(f"{stem}.depth.npy"), Path(f"{stem}.depth.png")
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        np.save(depth_file, 1 / nearness)
        Image.fromarray(colours[..., :3]).save(picture_file)
    except OSError as error:
        raise UserError(f"Cannot write the depth of {photo} to {stem.parent}: {error}") from None
    return depth_file, picture_file
