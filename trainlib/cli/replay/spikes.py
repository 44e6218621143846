"""Find where a loss curve jumps."""

import math
from statistics import median

from trainlib.cli.replay.stored import StoredRun
from trainlib.errors import UserError

_LOOK_BACK = 5
_FIRST_FALL = 10  # A run's first loss is its highest by nature, but seldom by more than this.


def worst_spike(losses: dict[int, float], *, after: int = 0) -> int:
    """The first step that is not finite, or else the one that rises most above those before it.

    A rise is measured against the loss around it plus the whole curve's, so that neither the large
    noise of the start nor the large ratios near zero decide.
    """
    steps = [step for step in losses if step > after]
    for step in steps:
        if not math.isfinite(losses[step]):
            return step
    finite = {step: loss for step, loss in losses.items() if math.isfinite(loss)}
    values, rises = list(finite.values()), {}
    typical = abs(median(values))
    for place, (step, loss) in enumerate(finite.items()):
        if place:
            level = median(values[max(0, place - _LOOK_BACK) : place])
        else:
            level = _FIRST_FALL * abs(median(values[: 1 + _LOOK_BACK]))
        rises[step] = (loss - level) / (abs(level) + typical or 1)
    return max(steps, key=rises.__getitem__)


def worst_row(run: StoredRun) -> range:
    """The steps that the log's worst row is a mean over."""
    losses, ends, skipped = {}, [0], 0
    for row in run.history:
        if not any(name == "lr" or name.startswith("train/") for name in row):
            continue
        ends.append(row["step"])
        if not run.is_scaled and row.get("train/skipped", 0) > skipped:
            losses[row["step"]], skipped = math.inf, row["train/skipped"]
        elif row.get("train/loss") is not None:
            losses[row["step"]] = row["train/loss"]
    if not losses:
        raise UserError(f"{run.folder} has logged no loss to find a spike in. Pass --step N.")
    last = worst_spike(losses)
    return range(max(end for end in ends if end < last) + 1, last + 1)
