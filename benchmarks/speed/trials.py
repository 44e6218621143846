"""Run each contender in a fresh process, in turns, and time its steps from inside its loss."""

import importlib
import json
import multiprocessing
import os
import runpy
import signal
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch

ROOT = Path(__file__).parents[2]
Figures = dict[str, float]

# Forked from a server that has done the slow imports.
forks = multiprocessing.get_context("forkserver")


def device() -> str:
    return os.environ["BENCHMARK_DEVICE"]


def report(**figures: float) -> NoReturn:
    """End the trial with these figures."""
    Path(f"figures-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(figures))
    os._exit(0)


class Clock:
    """Call it once a step. After some to warm up, it times `steps` more and ends the trial."""

    def __init__(self, warmup: int, steps: int) -> None:
        self.first, self.steps, self.seen = warmup + 1, steps, 0

    def __call__(self) -> None:
        self.seen += 1
        if self.seen in (self.first, self.first + self.steps):
            if device() == "cuda":
                torch.cuda.synchronize()
            if self.seen == self.first:
                self.began = time.perf_counter(), time.process_time()
                return
            wall = (time.perf_counter() - self.began[0]) / self.steps
            cpu = (time.process_time() - self.began[1]) / self.steps
            report(wall=wall, cpu=cpu, memory=psutil.Process().memory_info().rss)


def train_py(options: str, **recipe: Any) -> None:
    """The real train.py, with a recipe of these functions."""
    sys.modules["timed_recipe"] = module = type(sys)("timed_recipe")
    vars(module).update(recipe, __file__=__file__)
    arguments = ["--recipe", "timed_recipe", "--output_dir", "run", *options.split()]
    runpy.run_path(str(ROOT / "train.py"))["main"](arguments)


def peer(name: str) -> Any:
    return importlib.import_module(name)


def _child(work: Callable[[], Any], folder: str, threads: int, environment: dict[str, str]) -> None:
    os.setsid()  # So that its loader workers can be ended with it.
    os.chdir(folder)
    os.environ.update(environment)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(threads)
    work()


def trial(work: Callable[[], Any], *, threads: int = 1, processes: int = 1) -> Figures:
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    group |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes))
    with tempfile.TemporaryDirectory() as folder:
        children = []
        for rank in map(str, range(processes)):
            own = group | {"RANK": rank, "LOCAL_RANK": rank} if processes > 1 else {}
            children.append(forks.Process(target=_child, args=(work, folder, threads, own)))
            children[-1].start()
        for child in children:
            while child.is_alive():  # `join` would wait for its workers too.
                time.sleep(0.05)
            with suppress(ProcessLookupError):
                assert child.pid
                os.killpg(child.pid, signal.SIGKILL)
        if not (file := Path(folder, "figures-0.json")).exists():
            sys.exit(f"A trial failed:\n{Path(folder, 'output').read_text()}")
        return dict(json.loads(file.read_bytes()))


def in_turns(
    contenders: Mapping[str, Callable[[], Figures]], rounds: int
) -> dict[str, list[Figures]]:
    results: dict[str, list[Figures]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def ratio(above: list[Figures], below: list[Figures], key: str = "wall") -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [a[key] / b[key] for a, b in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def median(results: list[Figures], key: str = "wall") -> float:
    return statistics.median(figures[key] for figures in results)
