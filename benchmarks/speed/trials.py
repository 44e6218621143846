"""Run each contender in a fresh process, in turns, and time its steps from inside its loss."""

import importlib
import json
import math
import multiprocessing
import os
import runpy
import signal
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch

ROOT = Path(__file__).parents[2]
Figures = dict[str, float]
Rows = Iterator[tuple[str, str, str]]  # What, the ratio, and the figures behind it.

# Forked from a server that has done the slow imports.
forks = multiprocessing.get_context("forkserver")


def choose_device(name: str) -> None:
    os.environ["BENCHMARK_DEVICE"] = name
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # So that asking for a GPU spoils no fork.
    if name == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        sys.exit("There is no CUDA GPU. To try the code on a CPU, add --device cpu.")


def device() -> str:
    return os.environ["BENCHMARK_DEVICE"]


def report(**figures: float) -> NoReturn:
    """End the trial with these figures."""
    Path(f"figures-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(figures))
    os._exit(0)


class Clock:
    """Call it once a step. After some to warm up, it times `steps` more and ends the trial.

    Under `in_slices`, it stops the process after every 50 steps, and that pause is not timed.
    """

    def __init__(self, warmup: int, steps: int) -> None:
        self.steps, self.timed, self.wall, self.cpu = steps, -warmup - 1, 0.0, 0.0
        self.pauses = "BENCHMARK_SLICES" in os.environ
        self.slice = 50 if self.pauses else steps

    def __call__(self) -> None:
        self.timed += 1
        if self.timed < 0 or self.timed % self.slice:
            return
        if device() == "cuda":
            torch.cuda.synchronize()
        if self.timed:
            self.wall += (time.perf_counter() - self.began[0]) / self.steps
            self.cpu += (time.process_time() - self.began[1]) / self.steps
        if self.timed == self.steps:
            report(wall=self.wall, cpu=self.cpu, memory=psutil.Process().memory_info().rss)
        if self.pauses:
            signal.raise_signal(signal.SIGSTOP)
        self.began: tuple[float, float] = time.perf_counter(), time.process_time()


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
        return _figures(folder)


def entry(work: Callable[..., Any], *arguments: Any, **layout: int) -> Callable[[], Figures]:
    return partial(trial, partial(work, *arguments), **layout)


def _figures(folder: str) -> Figures:
    if not (file := Path(folder, "figures-0.json")).exists():
        sys.exit(f"A trial failed:\n{Path(folder, 'output').read_text()}")
    return dict(json.loads(file.read_bytes()))


def in_slices(works: Mapping[str, Callable[[], Any]]) -> dict[str, Figures]:
    """One trial of each, taking turns every few steps, so that all meet the same machine.

    A shared machine's speed drifts within seconds, by more than the contenders differ.
    """

    def wait(child: BaseProcess) -> None:
        with suppress(psutil.NoSuchProcess):
            while child.is_alive() and psutil.Process(child.pid).status() != "stopped":
                time.sleep(0.005)

    with ExitStack() as stack:
        folders = {name: stack.enter_context(tempfile.TemporaryDirectory()) for name in works}
        children = []
        for name, work in works.items():
            arguments = work, folders[name], 1, {"BENCHMARK_SLICES": "1"}
            children.append(child := forks.Process(target=_child, args=arguments))
            child.start()
            stack.callback(child.kill)
            wait(child)
        while children := [child for child in children[::-1] if child.is_alive()]:
            for child in children:
                psutil.Process(child.pid).resume()
                wait(child)
        return {name: _figures(folder) for name, folder in folders.items()}


def in_turns(
    contenders: Mapping[str, Callable[[], Figures]], rounds: int, *, seconds: float = math.inf
) -> dict[str, list[Figures]]:
    """After the first round, none is begun that would end later than `seconds` from now."""
    began = time.monotonic()
    results: dict[str, list[Figures]] = {name: [] for name in contenders}
    for number in range(rounds):
        if number and (time.monotonic() - began) * (number + 1) / number > seconds:
            break
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name]())
            print(f"Round {number + 1}, {name}: {results[name][-1]}", file=sys.stderr)
    return results


def ratio(above: list[Figures], below: list[Figures], key: str = "wall") -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [a[key] / b[key] for a, b in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def median(results: list[Figures], key: str = "wall") -> float:
    return statistics.median(figures[key] for figures in results)


def show(rows: Rows) -> None:
    print("| Work | Ratio: median (range) | Medians |\n|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
