"""Print the table of docs/performance.md. It needs the extra `bench`, and an idle machine.

python -m benchmarks.speed [--device cuda] [--rounds 5] [WORK ...]
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainlib.distributed.launcher import usable_cores

from . import costs, fashion, mlp
from .commands import command
from .large import frozen, workers
from .loading import image_files, loaders, tokenizing
from .photos import photos
from .predicting import predictions
from .storage import finish_rows, long_run_rows, state_rows
from .trials import (
    Rows,
    choose_device,
    device,
    entry,
    forks,
    in_slices,
    in_turns,
    median,
    ratio,
    show,
    trial,
)
from .validation import validation


def step(rounds: int, _: Path) -> Rows:
    works: dict[str, Callable[[], Any]] = {"floor": mlp.floor, "trainlib": mlp.trainlib}
    for name, work in mlp.PEERS.items():
        works[f"{name}, as taught"] = partial(work, False)
        works[f"{name}, tuned"] = partial(work, True)
    trials, key = [in_slices(works) for _ in range(rounds)], "cpu" if device() == "cpu" else "wall"
    results = {name: [each[name] for each in trials] for name in works}
    for name, times in list(results.items())[1:]:
        figure = f"{1e6 * median(times, key):.0f} µs"
        yield f"MLP step: {name} / floor", ratio(times, results["floor"], key), figure


def epoch(rounds: int, scratch: Path) -> Rows:
    fashion.write_data(file := scratch / "train.parquet")
    cores = usable_cores()
    ours = {"trainlib": "", "trainlib, compiled": "--train.compile true"}
    contenders = {name: entry(fashion.trainlib, file, o, threads=cores) for name, o in ours.items()}
    for name, work in {"Accelerate": fashion.accelerate, "Lightning": fashion.lightning}.items():
        tries = {n: entry(work, file, n, threads=cores) for n in {0, 1, min(cores, 8)}}
        best = min(tries, key=lambda workers: tries[workers]()["wall"])
        contenders[f"{name}, num_workers={best}"] = tries[best]
    results = in_turns(contenders, rounds)
    for name in list(results)[2:]:
        for own in ours:
            figure = f"{1e3 * median(results[name]):.0f} / {1e3 * median(results[own]):.0f} ms"
            yield f"Fashion-MNIST step: {name} / {own}", ratio(results[name], results[own]), figure


def save(rounds: int, _: Path) -> Rows:
    return costs.save_rows(rounds, 2500, usable_cores())


def resume(*_: Any) -> Rows:
    found = trial(costs.resume_late)
    figure = f"{found['loaded']:,} loaded, {found['unseen']} missed"
    yield (
        "Resume at 90% of a million samples: loaded / left",
        f"{found['loaded'] / 1e5:.2f}",
        figure,
    )


def start(rounds: int, _: Path) -> Rows:
    commands = {"": None, "Start to first step": "--recipe recipe.py", "`--help`": "--help"}
    results = in_turns({name: partial(costs.start, c) for name, c in commands.items()}, rounds)
    bare = results.pop("")
    for name, times in results.items():
        figure = f"{median(times):.2f} / {median(bare):.2f} s"
        yield f"{name}: trainlib / a bare Accelerate script", ratio(times, bare), figure


def processes(rounds: int, scratch: Path) -> Rows:
    if device() == "cuda" and torch.cuda.device_count() < 2:
        return
    fashion.write_data(file := scratch / "train.parquet")
    works = {"trainlib": partial(fashion.trainlib, file), "a bare DDP loop": partial(fashion.bare)}
    results = in_turns(
        {f"{name}{n}": entry(work, processes=n) for name, work in works.items() for n in (1, 2)},
        rounds,
    )
    for name in works:
        one, two = results[f"{name}1"], results[f"{name}2"]
        figure = f"{1e3 * median(one):.0f} / {1e3 * median(two):.0f} ms"
        yield f"Fashion-MNIST step, {name}: 1 process / 2", ratio(one, two), figure


def growth(rounds: int, scratch: Path) -> Rows:
    costs.write_shards(scratch / "few", 1)
    costs.write_shards(scratch / "many", 10)
    contenders = {
        "usual": entry(mlp.trainlib),
        "samples": entry(mlp.trainlib, 10 * mlp.SAMPLES),
        "steps": entry(mlp.trainlib, mlp.SAMPLES, 10 * mlp.STEPS),
        "few": entry(costs.stream, scratch / "few"),
        "streamed Parquet shards": entry(costs.stream, scratch / "many"),
    }
    results = in_turns(contenders, rounds)
    for name, base in (
        ("samples", "usual"),
        ("steps", "usual"),
        ("streamed Parquet shards", "few"),
    ):
        more, fewer = results[name], results[base]
        figure = f"{1e6 * median(more):.0f} / {1e6 * median(fewer):.0f} µs"
        yield f"10 times the {name}: time a step", ratio(more, fewer), figure
        figure = f"{median(more, 'memory') / 1e6:.0f} / {median(fewer, 'memory') / 1e6:.0f} MB"
        yield f"10 times the {name}: memory", ratio(more, fewer, "memory"), figure


WORKS: list[Callable[[int, Path], Rows]] = [
    *(command, step, epoch, photos),
    *(loaders, image_files, tokenizing, workers),
    *(validation, frozen, predictions),
    *(save, finish_rows, state_rows, resume, long_run_rows),
    *(start, processes, growth),
]


def main() -> None:
    works = {work.__name__.removesuffix("_rows"): work for work in WORKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", help=f"of {', '.join(works)}; default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - works.keys():
        parser.error(f"there is no work '{min(unknown)}'")
    choose_device(arguments.device)
    slow = ["torch._dynamo", "trainlib.run.run", "lightning", "torchvision", "datasets"]
    forks.set_forkserver_preload([*slow, "transformers.trainer", "ignite", "mmengine.runner"])

    def rows() -> Rows:
        for name in arguments.works or works:
            with tempfile.TemporaryDirectory() as scratch:
                yield from works[name](arguments.rounds, Path(scratch))

    show(rows())


if __name__ == "__main__":
    main()
