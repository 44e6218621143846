"""The curves of `trainlib compare`, with a band for each group of seeds."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from trainlib.cli.pictures import drawing, use_log_scale
from trainlib.cli.seed_groups import Group
from trainlib.report.history import read_history

Points = NDArray[np.float64]  # (2, N): the steps, and a figure at each.


def draw_curves(groups: list[Group], labels: list[str], names: list[str], picture: Path) -> None:
    histories = {run.folder: read_history(run.folder) for group in groups for run in group.runs}
    styles: list[dict[str, Any]] = [
        {"color": f"C{number % 10}", "linestyle": ("-", "--", "-.")[number // 10 % 3]}
        for number in range(len(groups))
    ]
    with drawing(picture, 3.6 * len(names), 3 + 0.08 * len(groups)) as plot:
        for axes, name in zip(plot.subplots(1, len(names)), names, strict=True):
            curves = {folder: _points(history, name) for folder, history in histories.items()}
            for group, style in zip(groups, styles, strict=True):
                _draw_group(axes, group, curves, style)
            values = np.concatenate([curve[1] for curve in curves.values()])
            if values.size and 0 < 100 * values.min() < values.max():  # As when one run blew up.
                use_log_scale(axes.yaxis)
            axes.set(xlabel="step", ylabel=name)
        handles = [Line2D([], [], **style) for style in styles]
        plot.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)


def _points(history: list[dict[str, Any]], name: str) -> Points:
    """The log has null for what was not finite."""
    by_step = {row["step"]: row[name] for row in history if row.get(name) is not None}
    return np.array([list(by_step), list(by_step.values())], dtype=np.float64)


def _draw_group(
    axes: Axes, group: Group, curves: dict[Path, Points], style: dict[str, Any]
) -> None:
    """The mean and its band as far as all counted runs reach, and thin lines for all else.

    A mean over those that are left would jump wherever one of them ends.
    """
    counted = {run.folder: curves[run.folder] for run in group.counted if curves[run.folder].size}
    end = -math.inf
    if counted:
        steps, mean, spread = mean_curve(list(counted.values()))
        axes.plot(steps, mean, marker="." if len(steps) < 30 else "", **style)
        if len(counted) > 1:
            axes.fill_between(
                steps, mean - spread, mean + spread, color=style["color"], alpha=0.2, lw=0
            )
        end = steps.max(initial=end)
    for run in group.runs:
        steps, values = curves[run.folder]
        rest = steps >= (end if run.folder in counted else -math.inf)
        if run.folder not in counted or (steps > end).any():
            axes.plot(steps[rest], values[rest], lw=0.6, marker=".", markersize=2, **style)


def mean_curve(curves: list[Points]) -> Points:
    """(3, N): the steps that all curves span, and the mean and the standard deviation at each."""
    steps = np.unique(np.concatenate([curve[0] for curve in curves]))
    for own_steps, _ in curves:
        steps = steps[(own_steps[0] <= steps) & (steps <= own_steps[-1])]
    values = np.stack([np.interp(steps, own_steps, own) for own_steps, own in curves])
    spread = values.std(0, ddof=1) if len(curves) > 1 else np.zeros_like(steps)
    return np.stack([steps, values.mean(0), spread])
