"""What a frozen base of 0.1B weights costs, and what it costs to start loader workers."""

import multiprocessing
import resource
import statistics
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import trainlib as tl

from .trials import Rows, device, entry, in_turns, median, ratio, report, train_py

WIDTH, BATCH = 2048, 128


def build_model(frozen_layers: int = 24) -> nn.Module:
    base = [nn.Linear(WIDTH, WIDTH).requires_grad_(False) for _ in range(frozen_layers)]
    return nn.Sequential(*base, nn.Linear(WIDTH, 512))


def build_data() -> dict[str, TensorDataset]:
    return {"train": TensorDataset(torch.randn(4 * BATCH, WIDTH))}


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Any:
    return model(batch[0]).square().mean()


def validate(way: str) -> None:
    accelerator = tl.build_accelerator()
    model, data = build_model().to(device()), build_data()["train"]
    loader = tl.build_loader(data, accelerator, batch_size=BATCH)
    ema, seconds = tl.ModelEma(model, decay=0.9) if way == "with an EMA" else None, []
    for _ in range(4):
        began = time.perf_counter()
        with torch.no_grad(), ema.applied() if ema else nullcontext():
            if way == "plain":
                batches = data.tensors[0].split(BATCH)
                sum(compute_loss(model, [each.to(device())]).item() for each in batches)
            else:
                tl.evaluate(model, loader, accelerator, compute_loss=compute_loss)
        seconds.append(time.perf_counter() - began)
    report(wall=min(seconds), memory=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def save(frozen_layers: int) -> None:
    original, seconds = tl.Run.save, []

    def timed(run: tl.Run) -> None:
        began = time.perf_counter()
        original(run)
        run.writer.wait()
        seconds.append(time.perf_counter() - began)

    options = f"--model.frozen_layers {frozen_layers} --train.batch_size 2 --train.max_steps 9"
    functions = {each.__name__: each for each in (build_data, build_model, compute_loss)}
    with patch.object(tl.Run, "save", timed):
        train_py(f"{options} --checkpoint.every 1 --train.ema_decay 0.9", **functions)
    report(wall=statistics.median(seconds[4:]))


def frozen(rounds: int, _: Path) -> Rows:
    ways = {way: entry(validate, way) for way in ("plain", "alone", "with an EMA")}
    results = in_turns(ways | {"base": entry(save, 24), "none": entry(save, 0)}, rounds)
    for way in list(ways)[1:]:
        pair = results[way], results["plain"]
        seconds = " / ".join(f"{median(each):.2f}" for each in pair)
        memory = " / ".join(f"{median(each, 'memory') / 1e6:.0f}" for each in pair)
        yield f"Validation {way} / a plain loop", ratio(*pair), f"{seconds} s, {memory} MB"
    pair = results["base"], results["none"]
    seconds = " / ".join(f"{median(each):.3f}" for each in pair)
    yield "A later save, with the base / without", ratio(*pair), f"{seconds} s"


def start_workers(method: str) -> None:
    """Epochs of one batch, which take little but their worker's start."""
    multiprocessing.set_start_method(method, force=True)
    samples = [torch.zeros(1)] * 4
    loader = tl.build_loader(samples, tl.build_accelerator(), batch_size=4, num_workers=1)
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        list(loader)
        seconds.append(time.perf_counter() - began)
    report(first=seconds[0], wall=statistics.median(seconds[1:]))


def workers(rounds: int, _: Path) -> Rows:
    results = in_turns({name: entry(start_workers, name) for name in ("spawn", "fork")}, rounds)
    for key, title in {"first": "first start", "wall": "later starts"}.items():
        seconds = " / ".join(f"{median(each, key):.2f}" for each in results.values())
        figure = ratio(results["spawn"], results["fork"], key)
        yield f"A worker's {title}: where Python spawns / forks", figure, f"{seconds} s"
