"""Draw the layers' gradients and updates."""

import math
from pathlib import Path
from typing import Any

from trainlib.cli.pictures import drawing, use_log_scale

_PANELS = {"grad_norm": "gradient norm, before clipping", "update_ratio": "update / weights"}
_MOST_LABELS = 80


def draw_layers(layers: list[dict[str, Any]], title: str, file: Path) -> None:
    names = [layer["name"] for layer in layers]
    every = math.ceil(len(names) / _MOST_LABELS)
    with drawing(file, 8, 1.1 + 0.16 * len(names) / every) as figure:
        panels = figure.subplots(1, 2, sharey=True)
        for axes, (key, label) in zip(panels, _PANELS.items(), strict=True):
            _draw_panel(axes, [layer[key] for layer in layers], every)
            axes.set_xlabel(label)
        panels[0].set_yticks(range(0, len(names), every), names[::every])
        panels[0].set_ylim(len(names) - 0.5, -0.5)
        figure.suptitle(title)


def _draw_panel(axes: Any, values: list[float | None], every: int) -> None:
    """A logarithmic axis has no place for some values, so those are written out."""
    drawn = {row: value for row, value in enumerate(values) if value and math.isfinite(value)}
    if drawn:
        use_log_scale(axes.xaxis)
        low, high = (math.log10(pick(drawn.values())) for pick in (min, max))
        axes.set_xlim(10.0 ** math.floor(low - 0.05), 10.0 ** math.ceil(high + 0.05))
        axes.plot(list(drawn.values()), list(drawn), "o", markersize=4)
    else:
        axes.set_xticks([])
    axes.grid(color="0.9")
    for row, value in enumerate(values):
        if row not in drawn and not row % every:
            text, colour = ("not finite", "tab:red") if value else ("none", "0.5")
            where = axes.get_yaxis_transform()
            axes.text(0.02, row, text, color=colour, va="center", transform=where)
