"""True and decoded paths, and the units' rate maps."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from .arena import Arena


@matplotlib.rc_context({"font.size": 8})
def draw_paths(arena: Arena, paths: Tensor, decoded: Tensor, file: Path) -> None:
    figure = Figure(figsize=(1.9 * len(paths) + 0.4, 2.7), layout="compressed")
    panels = figure.subplots(1, len(paths), squeeze=False, sharex=True, sharey=True)[0]
    for axes, true, guess in zip(panels, paths.numpy(), decoded.numpy(), strict=True):
        axes.fill(*arena.corners.T, facecolor="0.96", edgecolor="0.4")
        axes.plot(*true.T, color="black", linewidth=2, label="True")
        axes.plot(*guess.T, color="tab:orange", linewidth=1, label="Decoded")
        axes.plot(*true[0], "o", color="tab:blue", markersize=4, label="Start")
        error = np.linalg.norm(guess - true[1:], axis=1).mean()
        axes.set(aspect="equal", xlabel="x (m)", title=f"Mean error {100 * error:.1f} cm")
        axes.spines[:].set_visible(False)
    panels[0].set_ylabel("y (m)")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(file, dpi=150)


@matplotlib.rc_context({"font.size": 8})
def draw_rate_maps(maps: Tensor, scores: Tensor, file: Path, *, spread: bool = False) -> None:
    """Draw the 20 units with the best grid scores, or with `spread`, 20 from best to worst."""
    silent = maps.nan_to_num().flatten(1).abs().amax(1) == 0
    ranked = scores.masked_fill(silent, -np.inf).argsort(descending=True, stable=True)
    count = min(len(maps), 20)
    ranks = np.linspace(0, len(maps) - 1, count).round() if spread else np.arange(count)
    shown = ranked[ranks.astype(int)].tolist()
    which = "from the best grid score to the worst" if spread else "ranked by the score under each"
    rows = -(-count // 10)
    figure = Figure(figsize=(8, 0.98 * rows + 0.3), layout="constrained")
    figure.suptitle(f"Rate maps of {count} of the {len(maps)} units, {which}")
    for place, unit in enumerate(shown, 1):
        axes = figure.add_subplot(rows, 10, place, xticks=[], yticks=[])
        axes.imshow(maps[unit].numpy(), origin="lower")
        axes.set_xlabel(f"{scores[unit]:.2f}", labelpad=2)
    figure.savefig(file, dpi=150)
