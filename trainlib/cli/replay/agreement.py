"""Whether a replay has met the figures that the run logged."""

import math
from typing import Any

from trainlib.cli.replay.scratch import Scratch
from trainlib.cli.replay.stored import StoredRun
from trainlib.errors import name_some
from trainlib.run.identity import is_of_the_data

_ROUNDING = 1e-5


def _figures(history: list[dict[str, Any]]) -> dict[tuple[int, str], Any]:
    """The run's own figures. Times never repeat, and what a hook logs need not."""
    return {
        (row["step"], name): value
        for row in history
        for name, value in row.items()
        if name.partition("/")[0] in ("lr", "train", "train_epoch", "val")
    }


def _is_close(logged: Any, replayed: Any) -> bool:
    if not isinstance(logged, int | float) or not isinstance(replayed, int | float):
        return bool(logged == replayed)
    return math.isclose(logged, replayed, rel_tol=_ROUNDING, abs_tol=1e-9)


def compare_with_log(
    run: StoredRun, scratch: Scratch, step: int, *, is_finite: bool, error: str | None
) -> dict[str, Any]:
    """The result's "met" is None where the run has logged nothing to compare with."""
    logged, replayed = _figures(run.history), _figures(scratch.history)
    shared = [key for key in logged if key in replayed]
    misses = [
        f"at step {at} the run logged {name} {logged[at, name]}, and the replay has "
        f"{replayed[at, name]}"
        for at, name in shared
        if not _is_close(logged[at, name], replayed[at, name])
    ]
    if step == run.diverged_at and is_finite:
        misses.append(f"the run's step {step} was not finite, and the replay's is")
    if error and run.status != "failed" and step <= run.last_step:
        misses.append("the replay fails where the run went on")

    is_exact = not misses and all(logged[key] == replayed[key] for key in shared)
    met: bool | None = not misses
    if misses:
        text = f"The run's figures were NOT met: {misses[0]}. So this is not the run's own step."
    elif shared:
        first, last = min(at for at, _ in shared), max(at for at, _ in shared)
        steps = f"steps {first} to {last}" if first < last else f"step {last}"
        precision = "exactly" if is_exact else "to rounding"
        text = (
            f"The replay met all {len(shared)} figures that the run logged at {steps}, {precision}."
        )
    elif step == run.diverged_at:
        text = "The run logged no figures on the way."
    else:
        met, text = None, "The run has logged no figures of these steps to compare with."
    if met and step == run.diverged_at:
        text += " As in the run, the step is not finite."
    if changes := _changes(run, scratch, step):
        text += f" Changed since the run: {name_some(changes)}."
    elif misses:
        text += (
            " Look for changed data or code, other hardware or versions, and on a GPU, for "
            "train.deterministic. `trainlib check` finds what no replay can repeat."
        )
    return {"met": met, "exact": bool(met) and is_exact, "compared": len(shared), "text": text}


def _changes(run: StoredRun, scratch: Scratch, step: int) -> list[str]:
    launch = run.launch_of(step)
    code = scratch.record["code"]
    changes = [name for name, sha in launch["code"].items() if code.get(name, sha) != sha]
    then, now = run.record["settings"], scratch.record["settings"]
    facts = [key for key in then if key in now and is_of_the_data(key)]
    changes += [f"the {key}" for key in facts if then[key] != now[key]]
    if run.processes_for(launch) != launch["processes"]:
        changes.append("the number of processes")
    return changes
