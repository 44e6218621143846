"""`trainlib check`: does this recipe keep the promises, and if not, why?"""

import math
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from trainlib.cli.probe import KILL_AT, NOT_TRIED, SAVE_AT, STEPS, Probe
from trainlib.cli.trial import Trial
from trainlib.distributed.launcher import usable_cores
from trainlib.errors import RunError, UserError, name_some

Report = dict[str, Any]  # A probe's findings; or "error", why its trial has failed.


def check(script: Path, arguments: list[str]) -> bool:
    """Print a table of what holds. Returns whether nothing fails."""
    devices = torch.accelerator.device_count()
    print(f"Running {STEPS} steps in several ways...", flush=True)
    threads = str(max(1, usable_cores() // 2))
    arguments = [*arguments, "--train.threads", threads, "--train.deterministic", "true"]
    arguments += ["--train.skip_steps", "[]", "--log.level", "warning"]  # The guards' level.
    with tempfile.TemporaryDirectory(prefix="trainlib-check-") as scratch:

        def start(name: str, probe: Probe, processes: int = 1) -> Report:
            trial = Trial(probe, script, arguments, Path(scratch, name), processes, is_quiet=True)
            trial.is_fork = name != "first"
            if probe.halve and devices == 1:  # Two processes cannot share a GPU.
                trial.environment["ACCELERATE_USE_CPU"] = "1"
            return trial.run()[0]

        def run(name: str, processes: int = 1, **changes: Any) -> Report:
            try:
                return start(name, Probe(**changes), processes)
            except (UserError, RunError) as error:
                return {"error": str(error), "is_refused": isinstance(error, UserError)}

        def kill_and_resume() -> Report:
            run("killed", kill=True)
            report = run("killed")
            if 1 in report.get("steps", ()):
                return {"error": f"it started over, with no checkpoint of step {SAVE_AT}"}
            return report

        with ThreadPoolExecutor(1 if devices else 2) as pool:
            alone = pool.submit(start, "first", Probe(check_loss=True))
            workers = pool.submit(run, "workers", workers=2)
            first = alone.result()
            if not any(map(any, first["moves"].values())):  # Then all trials would agree.
                print(f"Nothing was tried: no weight changed in {STEPS} steps.")
                return False
            resumed = pool.submit(kill_and_resume)
            rarer = pool.submit(run, "rarer", validate_less=True)
            two = pool.submit(run, "two", 2, halve=True)
            one = pool.submit(run, "one", halve=True)
        # A whole trial that has the first one's bits shows that the command repeats itself.
        is_repeated = not all(_compare(first, each.result()) for each in (workers, rarer))
        repeated = None if is_repeated else _compare(first, run("again"))
        nudged = partial(run, "nudged", halve=True, nudge=True)
        layouts = _compare_layouts(one.result(), two.result(), nudged)
        layouts = layouts or (repeated and f"{NOT_TRIED}even one process does not repeat itself")

    faults = {
        "the same command twice": repeated,
        f"killed at step {KILL_AT}, resumed from {SAVE_AT}": _compare(first, resumed.result()),
        "with 2 loader workers": _compare(first, workers.result())
        or (not workers.result()["workers"] and f"{NOT_TRIED}the script's loader has no workers"),
        "validating less often": _compare_validations(first, rarer.result(), repeats=not repeated),
        "on 2 processes": layouts,
        "a batch against its parts": first["loss"],
        "every optimizer is saved": first["faults"].get("unsaved optimizer"),
        "every gradient has an optimizer": first["faults"].get("orphan"),
        "every parameter gets a gradient": _find_idle(first),
    }
    for title, fault in faults.items():
        verdict = f"FAILS  {fault}" if _fails(fault) else fault or "holds"
        print(f"{title:<34}{verdict}")
    return not any(map(_fails, faults.values()))


def _fails(finding: str | None) -> bool:
    return bool(finding and not finding.startswith(NOT_TRIED))


def _find_idle(first: Report) -> str | None:
    if "gradient" not in first:
        return f'{NOT_TRIED}the step fires no "backward:after"'
    names = name_some(first["idle"])
    return names and f"no gradient for {names}: use them in the loss, or freeze them"


def _failure(report: Report) -> str:
    lines = report["error"].splitlines()
    causes = [line for line in lines if "Error: " in line or "error: " in line]
    return f"it does not run: {(causes or lines)[0].strip()}"


def _compare(first: Report, other: Report, cause: str | None = None) -> str | None:
    if "error" in other:
        return _failure(other)
    steps = [step for step, digest in other["steps"].items() if digest != first["steps"][step]]
    if not steps:
        return None
    return f"differs from step {steps[0]} on: {cause or _likely_cause(first, other)}"


def _compare_validations(first: Report, rarer: Report, *, repeats: bool) -> str | None:
    ways = " or ".join([*first["eval_hooks"], "state outside the model"])
    cause = f"validation changes the training, through {ways}" if repeats else None
    if (fault := _compare(first, rarer, cause)) or first["validated"] != rarer["validated"]:
        return fault
    if any(first["validated"]):
        return f"{NOT_TRIED}the schedule follows validation, or the script ignores eval.every"
    return f"{NOT_TRIED}the run does not validate"


def _compare_layouts(one: Report, two: Report, run_nudged: Callable[[], Report]) -> str | None:
    if "error" in two:
        return _failure(two)
    if not two["in_step"]:
        return f"their weights drift apart: {_likely_cause(two, two)}"
    if one.get("is_refused"):  # As when the recipe has a train_step of its own.
        return f"{NOT_TRIED}they stay in step, but one process cannot take their shares in turn"
    if "error" in one:
        return _failure(one)
    if two["divided"]:
        return f"{NOT_TRIED}they stay in step, but each reads its own part of the stream"
    if _distance(one.get("gradient", []), two.get("gradient", [])) > 1e-4:
        return f"the first gradient differs: {_likely_cause(one, two)}"
    if max((gaps := _gaps(one, two)).values()) <= 1e-3:
        return None
    # Adam and low precision can amplify rounding a great deal. A nudged run shows how much.
    if "error" in (nudged := run_nudged()):
        return _failure(nudged)
    noise = _gaps(one, nudged)
    if all(gaps[key] <= 1e-3 + 5 * noise[key] for key in gaps):
        is_clear = median(gaps.values()) <= 1e-2
        return None if is_clear else f"{NOT_TRIED}the weights differ, but rounding does as much"
    carried = name_some(name for name, own in one["buffers"].items() if own != two["buffers"][name])
    cause = carried and f"a buffer that the passes write ({carried}). DDP keeps that of process 0"
    return f"the weights differ after {STEPS} steps: {cause or _likely_cause(one, two)}"


def _gaps(one: Report, other: Report) -> dict[tuple[str, str], float]:
    """For each parameter, how far apart its movements are, and the sums of its gradients."""
    keys = [(kind, name) for kind in ("moves", "gradients") for name in one[kind]]
    return {(k, name): _distance(one[k][name], other[k].get(name, [])) for k, name in keys}


def _distance(ours: list[float], theirs: list[float]) -> float:
    """Relative to the larger of the two."""
    if len(ours) != len(theirs):
        return float(any(ours) or any(theirs))
    return math.dist(ours, theirs) / (max(math.hypot(*ours), math.hypot(*theirs)) or 1)


def _likely_cause(first: Report, other: Report) -> str:
    """Name what is in no checkpoint, and differs between the runs or changes as they go."""
    start = min(other["state"])
    before, after = first["state"][0], first["state"][STEPS - 1]
    ours, theirs = first["state"][start], other["state"][start]
    between = [key for key, value in ours.items() if theirs.get(key) != value]
    moving = [key for key, value in after.items() if before.get(key) != value]
    if names := name_some(between or moving, 3):
        return f"state outside state_dict ({names}). Make it a buffer, or compute it from progress"
    return "look for an unseeded generator, the clock, or the order of a set or a folder"
