"""`trainlib check`: does this recipe keep the promises, and if not, why?"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from trainlib.cli.probe import KILL_AT, SAVE_AT, STEPS
from trainlib.distributed.launcher import usable_cores
from trainlib.errors import UserError, name_some

Report = dict[str, Any]  # What the probe wrote; or "error", the output of a trial that failed.

_HALVES = "a batch against its halves"
_COUPLED = (
    "the loss is {whole:.5g}, but {halves:.5g} in parts, so micro-batches and processes change "
    "it: it couples samples (use compute_joint_loss), or is a sum, or a mean over items that "
    "count_items does not count"
)
_VALIDATION_WRITES = (
    "validation changes the training, through an eval hook, or through state outside the model "
    "that compute_loss or the dataset changes"
)


def _run_trial(trial: dict[str, Any], processes: int, environment: dict[str, str]) -> Report:
    command = [sys.executable, "-m", "trainlib.cli.probe"]
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        torchrun = [
            "torch.distributed.run",
            f"--nproc_per_node={processes}",
            f"--master_port={port}",
        ]
        command[2:2] = [*torchrun, "-m"]
    report = Path(trial["folder"] + ".json")
    environment = {
        **os.environ,
        **environment,
        "TRAINLIB_TRIAL": json.dumps(trial | {"report": str(report)}),
    }
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace"
    )
    if report.exists():
        return dict(json.loads(report.read_bytes()))
    return {
        "error": done.stderr.strip() or f"It ended before step {STEPS}.",
        "status": done.returncode,
    }


def check(script: Path, arguments: list[str]) -> bool:
    """Print a table of what holds. Returns whether all of it does."""
    if not script.is_file():
        raise UserError(f"There is no {script}. Run this beside train.py, or pass --script FILE.")
    devices = torch.accelerator.device_count()
    print(f"Running {STEPS} steps in several ways...", flush=True)
    with tempfile.TemporaryDirectory(prefix="trainlib-check-") as scratch:

        def run(name: str, processes: int = 1, **changes: Any) -> Report:
            trial: dict[str, Any] = {"script": str(script), "arguments": arguments}
            trial["folder"] = f"{scratch}/{name}"
            trial |= dict.fromkeys(("kill", "halve", "no_validation", "compare_halves"), False)
            trial |= {"workers": 0, "threads": max(1, usable_cores() // 2)}
            on_cpu = changes.get("halve") and devices == 1  # Two processes cannot share a GPU.
            environment = {"ACCELERATE_USE_CPU": "1"} if on_cpu else {}
            return _run_trial(trial | changes, processes, environment)

        def kill_and_resume() -> Report:
            run("killed", kill=True)
            report = run("killed")
            if "1" in report.get("steps", ()):
                return {"error": f"error: it started over, with no checkpoint of step {SAVE_AT}"}
            return report

        if "error" in (first := run("first", compare_halves=True)):
            if first["status"] == 2:
                raise UserError(first["error"].rpartition("error: ")[2])
            print(f"The recipe does not train:\n{first['error']}")
            return False
        with ThreadPoolExecutor(1 if devices else 2) as pool:
            resumed = pool.submit(kill_and_resume)
            workers = pool.submit(run, "workers", workers=2)
            unvalidated = pool.submit(run, "unvalidated", no_validation=True)
            two = pool.submit(run, "two", 2, halve=True)
            one = pool.submit(run, "one", halve=True)
        # A whole trial that has the first one's bits shows that the command repeats itself.
        is_repeated = not all(_compare(first, each.result()) for each in (workers, unvalidated))
        repeated = None if is_repeated else _compare(first, run("again"))

    unsaved, halves = first["faults"].get("unsaved optimizer"), first["halves"]
    faults = {
        "the same command twice": repeated,
        f"killed at step {KILL_AT}, resumed from {SAVE_AT}": _compare(
            first, resumed.result(), "an optimizer that is not saved" if unsaved else None
        ),
        "with 2 loader workers": _compare(first, workers.result()),
        "validating less often": _compare(
            first, unvalidated.result(), None if repeated else _VALIDATION_WRITES
        ),
        "on 2 processes": _compare_layouts(one.result(), two.result()),
        _HALVES: halves.get("differ") and _COUPLED.format(**halves),
        "every optimizer is saved": unsaved,
        "every gradient has an optimizer": first["faults"].get("orphan"),
        "every parameter gets a gradient": first["idle"]
        and f"no gradient for {name_some(first['idle'])}: use them in the loss, or freeze them",
    }
    for title, fault in faults.items():
        verdict = f"FAILS  {fault}" if fault else "holds"
        if title == _HALVES and "untried" in halves:
            verdict = f"not tried: {halves['untried']}"
        print(f"{title:<34}{verdict}")
    return not any(faults.values())


def _failure(report: Report) -> str:
    lines = report["error"].splitlines()
    causes = [line for line in lines if "Error: " in line or "error: " in line]
    return f"it does not run: {(causes or lines[-1:])[0].strip()}"


def _compare(first: Report, other: Report, cause: str | None = None) -> str | None:
    if "error" in other:
        return _failure(other)
    steps = [step for step, digest in other["steps"].items() if digest != first["steps"][step]]
    if not steps:
        return None
    return f"differs from step {steps[0]} on: {cause or _likely_cause(first, other)}"


def _compare_layouts(one: Report, two: Report) -> str | None:
    if "error" in two:
        return _failure(two)
    if not two["in_step"]:
        return f"their weights drift apart: {_likely_cause(two, two)}"
    if "error" in one:  # A train_step of the recipe's own cannot take micro-batches in turn.
        return None if one["status"] == 2 else _failure(one)
    if two["divided"]:  # Each process reads its own shards, so a step has other samples.
        return None
    ours, theirs = one.get("gradient", {}), two.get("gradient", {})
    a, b = (torch.tensor([x for name in sorted(g) for x in g[name]]) for g in (ours, theirs))
    if a.shape != b.shape or (a - b).norm() > 1e-4 * a.norm():
        return f"the first gradient differs: {_likely_cause(one, two)}"
    return None


def _likely_cause(first: Report, other: Report) -> str:
    """Name what is in no checkpoint, and differs between the runs or changes as they go."""
    start = min(other["state"], key=int)
    before, after = first["state"]["0"], first["state"][str(STEPS - 1)]
    between = [
        key
        for key, value in first["state"][start].items()
        if other["state"][start].get(key) != value
    ]
    moving = [key for key, value in after.items() if before.get(key) != value]
    suspects = [key.split(" ", 1) for key in between or moving]
    if generators := [name for kind, name in suspects if kind == "generator"]:
        return f"a private generator ({name_some(generators, 3)}). Use the global ones"
    if suspects:
        names = name_some((name for _, name in suspects), 3)
        return f"state outside state_dict ({names}). Make it a buffer, or compute it from progress"
    return "look for a private generator, the clock, or the order of a set or a folder"
