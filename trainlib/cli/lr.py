"""`trainlib lr`: train briefly while the learning rate rises, and show where the loss falls."""

import math
import tempfile
from pathlib import Path

import numpy as np

from trainlib.cli.lr_curve import WINDOW, Curve
from trainlib.cli.lr_trial import RangeTest
from trainlib.cli.pictures import check_picture, drawing, use_log_scale
from trainlib.cli.trial import Trial
from trainlib.errors import UserError


def find_lr(
    script: Path, arguments: list[str], low: float, high: float, steps: int, picture: Path
) -> tuple[float, float] | None:
    """Print and return the rates over which the loss falls, if it does."""
    if not 0 < low < high < math.inf:
        raise UserError(f"--min-lr must lie above 0 and below --max-lr, not {low} and {high}.")
    if steps < 2 * WINDOW:
        raise UserError(f"--steps must be at least {2 * WINDOW}, not {steps}.")
    check_picture(picture)
    print(f"Raising the rate from {low:g} to {high:g} in {steps} steps...", flush=True)
    test = RangeTest(np.geomspace(low, high, steps).tolist())
    arguments = [*arguments, "--log.level", "error", "--train.skip_steps", "[]"]
    with tempfile.TemporaryDirectory(prefix="trainlib-lr-") as scratch:
        (report,) = Trial(test, script, arguments, Path(scratch)).run()
    curve = Curve(report["rates"], report["losses"])
    print(f"Stopped after {len(curve.rates)} steps, at {curve.rates[-1]:.2g}: {report['ending']}.")
    if falling := curve.falling_range():
        print(f"The loss falls, or stays low, at rates from {falling[0]:.2g} to {falling[1]:.2g}.")
    else:
        print("The loss never falls by more than its noise. Try a larger batch, or another range.")
    _draw(curve, report["base"], picture)
    print(f"The present rate is {report['base']:g}. The curve is in {picture}.")
    return falling


def _draw(curve: Curve, present: float, picture: Path) -> None:
    smooth = curve.smoothed()
    with drawing(picture, 5.5, 3.4) as plot:
        axes = plot.subplots()
        axes.plot(curve.rates, curve.losses, color="C0", alpha=0.3, lw=0.8, label="each step")
        axes.plot(curve.rates, smooth, color="C0", label=f"mean of {WINDOW} steps")
        axes.axvline(present, color="0.5", linestyle=":", label=f"present: {present:g}")
        if falling := curve.falling_range():
            axes.axvspan(*falling, color="C2", alpha=0.12, lw=0, label="range")
        # The losses after the valley can be so high that they would flatten it.
        before_the_valley = curve.losses[: max(int(smooth.argmin()), WINDOW)]
        bottom, top = min(curve.losses), max(before_the_valley)
        if top > bottom:
            axes.set_ylim(bottom - 0.05 * (top - bottom), top + 0.3 * (top - bottom))
        use_log_scale(axes.xaxis)
        axes.set(xlabel="learning rate", ylabel="training loss")
        plot.legend(loc="outside lower center", ncols=4, frameon=False)
