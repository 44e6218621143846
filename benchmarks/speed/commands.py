"""Whole commands, from the start of Python to its exit."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from .trials import ROOT, Figures, Rows, in_turns, median, ratio

PEERS = {"accelerate": "Accelerate", "lightning": "Lightning", "trainer": "Hugging Face Trainer"}


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(*arguments: str) -> Figures:
    """Return the seconds that Python takes with these arguments, on one thread in a new folder."""
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    with tempfile.TemporaryDirectory() as folder:
        cpu = _cpu_seconds()
        wall = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True
        )
        if done.returncode:
            sys.exit(f"A trial failed:\n{done.stderr.decode()}")
        return {"wall": time.perf_counter() - wall, "cpu": _cpu_seconds() - cpu}


def command(rounds: int, _: Path) -> Rows:
    train_py = [str(ROOT / "train.py"), "--recipe", str(Path(__file__).with_name("small.py"))]
    for samples in (5000, 50_000):
        ours = partial(run, *train_py, "--train.epochs", "20", "--data.samples", str(samples))
        contenders = {"trainlib": ours}
        for script, name in PEERS.items():
            contenders[name] = partial(run, "-m", "benchmarks.speed.scripts", script, str(samples))
        if samples == 5000:
            in_turns(contenders, 1)  # So that every file has been read and compiled once.
        results = in_turns(contenders, rounds)
        for name in PEERS.values():
            pair = results["trainlib"], results[name]
            for key in ("cpu", "wall"):
                work = f"20 epochs of {samples:,} samples, {key} time: trainlib / {name}"
                seconds = " / ".join(f"{median(each, key):.2f}" for each in pair)
                yield work, ratio(*pair, key), f"{seconds} s"
