"""What a validation costs beside its forward passes, as CPU time over a hand-written loop's."""

import resource
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import trainlib as tl

from .trials import Figures, Rows, entry, in_turns, median, ratio, report, train_py

Case = tuple[nn.Module, TensorDataset, int]  # A model, its samples, and the batch size.


def samples(count: int, inputs: tuple[int, ...], targets: tuple[int, ...]) -> TensorDataset:
    return TensorDataset(torch.randn(count, *inputs), torch.randn(count, *targets))


def readme_net() -> Case:
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))
    return model, samples(4000, (8,), (1,)), 8


def small_mlp() -> Case:
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*layers), samples(4000, (64,), (10,)), 8


def many_tensors() -> Case:
    """100 transformer layers of 12 tensors each."""
    stages = [[nn.TransformerEncoderLayer(32, 2, 64) for _ in range(25)] for _ in range(4)]
    model = nn.Sequential(*(nn.Sequential(*layers) for layers in stages))
    return model, samples(32, (4, 32), (4, 32)), 8


def frozen_base() -> Case:
    """Passes of 40 tokens."""
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(48)]
    model = nn.Sequential(nn.Sequential(*blocks).requires_grad_(False), nn.Linear(256, 1))
    return model, samples(40, (40, 256), (40, 1)), 1


def large_model() -> Case:
    """100 million weights, all of which train."""
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(24)))
    return model, samples(32, (2048,), (2048,)), 32


def compute_loss(model: nn.Module, batch: Any) -> Tensor:
    return nn.functional.mse_loss(model(batch[0]), batch[1])


@torch.no_grad()
def by_hand(model: nn.Module, data: TensorDataset, batch_size: int) -> float:
    model.eval()
    total = 0.0
    for start in range(0, len(data), batch_size):
        batch = data[start : start + batch_size]
        total += compute_loss(model, batch).item() * len(batch[0])
    model.train()
    return total / len(data)


def cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def report_pairs(pairs: list[tuple[float, float]], **more: float) -> None:
    """Report the medians of our times and of the hand-written loop's, without the first pair."""
    ours, plain = zip(*pairs[1:], strict=True)
    report(ours=statistics.median(ours), plain=statistics.median(plain), **more)


def evaluate(build: Callable[[], Case], repeats: int) -> None:
    """`tl.evaluate` and the hand-written loop, in turns."""
    accelerator = tl.build_accelerator()
    model, data, batch_size = build()
    loader = tl.build_loader(data, accelerator, batch_size=batch_size)
    ours = partial(tl.evaluate, model, loader, accelerator, compute_loss=compute_loss)
    plain = partial(by_hand, model, data, batch_size)
    plain()
    memory = peak_memory()
    pairs = [(cpu_seconds(ours), cpu_seconds(plain)) for _ in range(repeats)]
    report_pairs(pairs, memory=peak_memory() - memory)


def validate_in_train_py(build: Callable[[], Case], repeats: int) -> None:
    """The whole job `validate`, with its logging. At a rate of 0, only the first is a new best."""
    model, data, batch_size = build()
    every = tl.Hooks.every
    pairs = []

    def timed_every(hooks: tl.Hooks, *arguments: Any, **options: Any) -> Callable[..., Any]:
        def add(job: Callable[[], None]) -> Any:
            def validate() -> None:
                plain = partial(by_hand, model, data, batch_size)
                pairs.append((cpu_seconds(job), cpu_seconds(plain)))

            is_validation = job.__name__ == "validate"
            return every(hooks, *arguments, **options)(validate if is_validation else job)

        return add

    with patch.object(tl.Hooks, "every", timed_every):
        train_py(
            f"--train.batch_size {batch_size} --train.max_steps {repeats} --optimizer.lr 0 "
            "--eval.every 1 --checkpoint.every null",
            build_data=lambda: {"train": data, "val": data},
            build_model=lambda: model,
            compute_loss=compute_loss,
        )
    report_pairs(pairs)


def times(results: list[Figures], way: str) -> list[Figures]:
    return [{"cpu": figures[way]} for figures in results]


def validation(rounds: int, _: Path) -> Rows:
    large = "100 million trained weights"
    works = {
        "batches of 8, the README's net": entry(evaluate, readme_net, 21),
        "batches of 8, the small MLP": entry(evaluate, small_mlp, 21),
        "1,200 tensors": entry(evaluate, many_tensors, 11),
        "1,200 tensors, with all that train.py does": entry(validate_in_train_py, many_tensors, 9),
        large: entry(evaluate, large_model, 4),
        "40 tokens through a frozen base": entry(evaluate, frozen_base, 7),
    }
    for name, results in in_turns(works, rounds).items():
        figures = f"{1e3 * median(results, 'ours'):.0f} / {1e3 * median(results, 'plain'):.0f} ms"
        if name == large:
            figures += f", {median(results, 'memory') / 1e6:.0f} MB more"
        figure = ratio(times(results, "ours"), times(results, "plain"), "cpu")
        yield f"Validation / a hand-written loop: {name}", figure, figures
