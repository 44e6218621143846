"""`trainlib lr`: train briefly while the learning rate rises, and show where the loss falls."""

import math
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from trainlib.cli.output import check_picture_name, drawing, use_log_scale
from trainlib.cli.trial import Trial, Watcher
from trainlib.distributed.unwrapping import optimizers_in
from trainlib.errors import RunError, UserError
from trainlib.optim.combined import as_one_optimizer
from trainlib.optim.rates import base_rate, read_rates, set_lr

_RADIUS = 5  # The smoothed loss is a mean over this many steps to either side.
_WINDOW = 2 * _RADIUS + 1
_CLEAR_FALL = 5.0  # In standard errors. The lowest of many noisy means is some 3 below by chance.


def find_lr(
    script: Path, arguments: list[str], min_lr: float, max_lr: float, steps: int, plot: Path
) -> tuple[float, float] | None:
    """Print and return the rates over which the loss falls, if it does."""
    if not 0 < min_lr < max_lr < math.inf:
        raise UserError(f"--min-lr must lie above 0 and below --max-lr, not {min_lr} and {max_lr}.")
    if steps < 2 * _WINDOW:
        raise UserError(f"--steps must be at least {2 * _WINDOW}, not {steps}.")
    check_picture_name(plot)
    print(f"Raising the rate from {min_lr:g} to {max_lr:g} in {steps} steps...", flush=True)
    rates = np.geomspace(min_lr, max_lr, steps).tolist()
    arguments = [*arguments, "--log.level", "error", "--train.skip_steps", "[]"]
    with tempfile.TemporaryDirectory(prefix="trainlib-lr-") as scratch:
        (findings,) = Trial(RangeTest(rates), script, arguments, Path(scratch)).run()
    losses = findings["losses"]
    present = findings["present"]
    rates = rates[: len(losses)]
    print(f"Stopped after {len(rates)} steps, at {rates[-1]:.2g}: {findings['ending']}.")
    falling = falling_range(rates, losses)
    if falling:
        print(f"The loss falls, or stays low, at rates from {falling[0]:.2g} to {falling[1]:.2g}.")
    else:
        print("The loss never falls by more than its noise. Try a larger batch, or another range.")
    _draw(rates, losses, falling, present, plot)
    print(f"The present rate is {present:g}. The curve is in {plot}.")
    return falling


class RangeTest(Watcher):
    """Gives each step the next of these rates, and records its loss."""

    def __init__(self, rates: list[float]) -> None:
        self._rates = rates
        self._losses: list[float] = []

    def adjust(self, cfg: Any, recipe: Any, run: Any = None) -> None:
        super().adjust(cfg, recipe, run)
        # So long that whatever follows the run's progress stays as it is at the start.
        cfg.train.max_steps = 10**6
        cfg.train.ema_decay = None
        cfg.scheduler = {"type": "constant"}
        cfg.eval.every = None
        cfg.eval.at_start = False

    def start(self, model: Any, loader: Any) -> None:
        """The rate that is swept is the loop's optimizer's. All others keep their ratio to it."""
        optimizer = as_one_optimizer(self.hooks.shared["optimizer"])
        if not read_rates(optimizer).get("lr"):
            raise UserError("The optimizer has no rate above 0 to vary. Set optimizer.lr.")
        self._present = base_rate(optimizer, "initial_lr")
        self._ratios = {
            each: base_rate(each, "initial_lr") / self._present
            for each in [*optimizers_in(optimizer).values(), *self.saved_optimizers()]
            if any(group.get("lr") for group in each.param_groups)
        }

    def on_step_before(self) -> None:
        for optimizer, ratio in self._ratios.items():
            set_lr(optimizer, self._rates[len(self._losses)] * ratio)

    def on_step_after(self, loss: Any, progress: Any) -> None:
        losses = self._losses
        if not math.isclose(progress.meters.rates["lr"], self._rates[len(losses)], rel_tol=1e-4):
            raise UserError("The step sets the learning rate itself, so it cannot be varied.")
        if loss is None and not losses:
            raise UserError("The step returns no 'loss', so there is no curve to draw.")
        loss = losses[-1] if loss is None else float(loss)  # The step may have had no items.
        if not math.isfinite(loss):
            raise RunError(f"Step {progress.step}: the loss is {loss}.")
        losses.append(loss)
        if _has_diverged(losses):
            self._finish("the loss diverged")
        if len(losses) == len(self._rates):
            self._finish("the range ended")
        if progress.done:
            self._finish("the run ended")

    def fail(self, error: Exception) -> None:
        """Weights that have blown up can make a step raise anything. That ends the curve."""
        if self._losses and not isinstance(error, UserError):
            self._finish(f"the next step raised {type(error).__name__}: {error}".rstrip("."))

    def _finish(self, ending: str) -> NoReturn:
        self.leave({"losses": self._losses, "present": self._present, "ending": ending})


def falling_range(rates: list[float], losses: list[float]) -> tuple[float, float] | None:
    """Return the rates at which the loss has made a quarter of its fall, and lost a quarter again.

    Returns None if the fall is too small to tell from noise.
    """
    if len(losses) < 2 * _WINDOW:
        return None
    smooth = _smooth(losses)
    lowest = int(smooth.argmin())
    # The noise is taken from the differences between neighbours, which a slow fall hardly changes.
    noise = np.diff(losses[: max(lowest, 2 * _WINDOW)]).std() / math.sqrt(2)
    start = losses[: max(lowest // 4, _WINDOW)]
    error = noise * math.sqrt(1 / len(start) + 1 / _WINDOW)
    fall = np.mean(start) - smooth[lowest]
    if fall <= _CLEAR_FALL * error:
        return None
    height = (smooth - smooth[lowest]) / fall
    first = max(step for step in range(lowest) if height[step] > 0.75)
    last = next((step - 1 for step in range(lowest, len(smooth)) if height[step] > 0.25), -1)
    return rates[first], rates[last]


def _has_diverged(losses: list[float]) -> bool:
    """Whether the last few losses all lie far above the first ones. Losses may be negative."""
    start = max(losses[:_WINDOW])
    scale = max(abs(start), start - min(losses))
    return len(losses) >= 2 * _WINDOW and min(losses[-_RADIUS:]) > start + 3 * scale


def _smooth(losses: list[float]) -> NDArray[np.float64]:
    """Return a centred mean. A running average would lag, and put the valley at too high a rate."""
    steps = range(len(losses))
    return np.array([np.mean(losses[max(i - _RADIUS, 0) : i + _RADIUS + 1]) for i in steps])


def _draw(
    rates: list[float],
    losses: list[float],
    falling: tuple[float, float] | None,
    present: float,
    plot: Path,
) -> None:
    smooth = _smooth(losses)
    with drawing(plot, 5.5, 3.4) as canvas:
        axes = canvas.subplots()
        axes.plot(rates, losses, color="C0", alpha=0.3, lw=0.8, label="each step")
        axes.plot(rates, smooth, color="C0", label=f"mean of {_WINDOW} steps")
        axes.axvline(present, color="0.5", linestyle=":", label=f"present: {present:g}")
        if falling:
            axes.axvspan(*falling, color="C2", alpha=0.12, lw=0, label="range")
        # The losses after the valley can be so high that they would flatten it.
        bottom, top = min(losses), max(losses[: max(int(smooth.argmin()), _WINDOW)])
        if top > bottom:
            axes.set_ylim(bottom - 0.05 * (top - bottom), top + 0.3 * (top - bottom))
        use_log_scale(axes.xaxis)
        axes.set(xlabel="learning rate", ylabel="training loss")
        canvas.legend(loc="outside lower center", ncols=4, frameon=False)
