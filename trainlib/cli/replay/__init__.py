"""`trainlib replay`: choose the step, have it trained again, and report on it."""

import math
import tempfile
from pathlib import Path
from statistics import median

from trainlib.cli.replay.report import check_destination, print_report, write_report
from trainlib.cli.replay.retraining import Retrainer, StoredRun
from trainlib.errors import RunError, UserError

_LOOK_BACK = 5  # A spike is measured against this many losses before it.
_FIRST_FALL = 10  # A run's first loss is its highest by nature, but seldom by a larger factor.


def replay(
    run: Path,
    *,
    step: int | None = None,
    to: Path | None = None,
    pdb: bool = False,
    script: Path | None = None,
    processes: int | None = None,
) -> None:
    """Train a step of the run again, and write and print a report on it. See docs/replay.md."""
    stored = StoredRun(run, script, processes)
    check_destination(to or Path("replays", "step"), run)
    if step is not None:
        if step < 1:
            raise UserError(f"Steps count from 1, so there is no step {step}.")
        if step > stored.last_step:
            raise UserError(f"{run} has no step {step}: its last is {stored.last_step}.")
    with tempfile.TemporaryDirectory(prefix="trainlib-replay-") as scratch:
        retrainer = Retrainer(stored, Path(scratch), pdb=pdb)
        if step is None and stored.status == "failed":
            step = _inspect_failure(stored, retrainer)
        else:
            step = step or _find_spike(stored, retrainer)
            retrainer.inspect(step)
        if not retrainer.has_inspected:
            raise _ended_early(retrainer, step)
        to = to or Path("replays", f"{run.resolve().name}-step-{step}")
        report = write_report(stored, retrainer, step, to)
    print_report(report, to)


def _inspect_failure(run: StoredRun, retrainer: Retrainer) -> int:
    """Inspect the step at which the run failed, and return its number."""
    step: int = run.record["step"]
    if run.diverged_at:
        step = run.diverged_at
    elif run.record.get("diverged"):  # The weights overflowed at some step since the last save.
        step = max(step, 1)
        saved = max((at for at, _ in run.checkpoints() if at < step), default=0)
        retrainer.train(range(saved + 1, step + 1))
        step = min(retrainer.overflows, default=step)
    elif not (step and run.record.get("failed_in_job")):  # It came in the next step, or before.
        print(f"The run failed after step {step}.")
        retrainer.inspect(step + 1)
        if retrainer.has_inspected or not step or retrainer.ending["step"] < step:
            return step + 1
        retrainer.notes.append(f"The run failed before step {step + 1} began: {run.error}")
    print(f"The run failed at step {step}.")
    retrainer.inspect(step)
    return step


def _find_spike(run: StoredRun, retrainer: Retrainer) -> int:
    """Return the step of the worst spike. Steps that share a row of the log are trained again."""
    steps = _steps_of_worst_row(run)
    if len(steps) == 1:
        print(f"The worst spike in the log is at step {steps[0]}.")
        return steps[0]
    print(f"The worst spike in the log is in the mean of steps {steps[0]} to {steps[-1]}.")
    retrainer.train(steps)
    losses = {
        step: each["loss"] if run.is_fp16 or math.isfinite(each["grad_norm"]) else math.inf
        for step, each in sorted(retrainer.metrics.items())
    }
    if max(losses, default=0) < steps[0]:
        raise _ended_early(retrainer, steps[0])
    step = _worst_spike(losses, after=steps[0] - 1)
    print(f"The worst of those is step {step}.")
    return step


def _steps_of_worst_row(run: StoredRun) -> range:
    """Return the steps that the log's worst row is a mean over."""
    losses = {}
    ends = [0]
    skipped = 0
    for row in run.history:
        if not any(name == "lr" or name.startswith("train/") for name in row):
            continue
        ends.append(row["step"])
        if not run.is_fp16 and row.get("train/skipped", 0) > skipped:
            losses[row["step"]] = math.inf
            skipped = row["train/skipped"]
        elif row.get("train/loss") is not None:
            losses[row["step"]] = row["train/loss"]
    if not losses:
        raise UserError(f"{run.folder} has logged no loss to find a spike in. Pass --step N.")
    last = _worst_spike(losses)
    return range(max(end for end in ends if end < last) + 1, last + 1)


def _worst_spike(losses: dict[int, float], *, after: int = 0) -> int:
    """Return the first step that is not finite, or else the one whose loss rises most.

    A rise is measured against the loss around it plus the whole curve's, so that neither the large
    noise of the start nor the large ratios near zero decide.
    """
    steps = [step for step in losses if step > after]
    for step in steps:
        if not math.isfinite(losses[step]):
            return step
    finite = {step: loss for step, loss in losses.items() if math.isfinite(loss)}
    values = list(finite.values())
    rises = {}
    typical = abs(median(values))
    for place, (step, loss) in enumerate(finite.items()):
        if place:
            level = median(values[max(0, place - _LOOK_BACK) : place])
        else:
            level = _FIRST_FALL * abs(median(values[: 1 + _LOOK_BACK]))
        rises[step] = (loss - level) / (abs(level) + typical or 1)
    return max(steps, key=rises.__getitem__)


def _ended_early(retrainer: Retrainer, step: int) -> Exception:
    ending = retrainer.ending
    if not ending["error"]:
        return UserError(f"The run has no step {step}: it ends at step {ending['step']}.")
    return RunError(
        f"The replay fails at or after step {ending['step']}, before step {step} begins:\n"
        + (ending["traceback"] or ending["error"]).strip()
    )
