"""What is not a step: saving, resuming, starting, and the memory of a stream."""

import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from .mlp import Net
from .trials import (
    ROOT,
    Figures,
    Rows,
    device,
    entry,
    in_turns,
    median,
    peer,
    ratio,
    report,
    train_py,
)


def save_rows(rounds: int, width: int, threads: int, *, seconds: float = math.inf) -> Rows:
    works = {"ours": trainlib_save, "theirs": accelerate_save}
    contenders = {name: entry(work, width, threads=threads) for name, work in works.items()}
    ours, theirs = in_turns(contenders, rounds, seconds=seconds).values()
    megabytes = 8 * width**2 * 4 * 3 / 1e6  # The weights, and AdamW's two moments.
    for key, which in (("first", "a launch's first"), ("wall", "a later")):
        work = f"Blocked by {which} {megabytes:.0f} MB save: trainlib / `save_state`"
        yield (
            work,
            ratio(ours, theirs, key),
            f"{median(ours, key):.2f} / {median(theirs, key):.2f} s",
        )


def _large_model(width: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(8)))


def trainlib_save(width: int) -> None:
    """The time between two steps, with a save in it. The first save also allocates the buffers."""
    moments: list[float] = []

    def on_step_before(progress: Any) -> None:
        moments.append(time.perf_counter())
        if progress.step == 2:
            report(first=moments[2] - moments[1], wall=moments[4] - moments[3])
        while progress.step and not Path("run/checkpoints/step-00000001").exists():
            time.sleep(0.1)

    train_py(
        "--train.batch_size 1 --checkpoint.every 1",
        build_data=lambda: {"train": torch.randn(9, width)},
        build_model=lambda: _large_model(width),
        compute_loss=lambda model, batch: model(batch).mean(),
        on_step_before=on_step_before,
        on_step_after=lambda: moments.append(time.perf_counter()),
    )


def accelerate_save(width: int) -> None:
    accelerator, model, seconds = peer("accelerate").Accelerator(), _large_model(width), []
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
    model(torch.randn(1, width, device=device())).mean().backward()
    optimizer.step()
    for folder in ("first", "second"):
        began = time.perf_counter()
        accelerator.save_state(folder)
        seconds.append(time.perf_counter() - began)
    report(first=seconds[0], wall=seconds[1])


def resume_late() -> None:
    """Stop at 90% of an epoch of a million samples, and count the samples that the resume loads."""
    loaded: list[int] = []

    class Million:
        def __len__(self) -> int:
            return 10**6

        def __getitems__(self, indices: list[int]) -> list[int]:
            loaded.extend(indices)
            return indices

    def run(steps: int) -> None:
        train_py(
            f"--train.batch_size 10000 --train.max_steps {steps} --resume latest",
            build_data=lambda: {"train": Million()},
            build_model=lambda: nn.Linear(1, 1),
            compute_loss=lambda model, batch: model(batch[:, None] / 1e6).mean(),
        )

    run(90)
    before = len(loaded)
    run(100)
    report(loaded=len(loaded) - before, unseen=10**6 - len(set(loaded)))


_RECIPE = """
import os, torch
def build_data(): return {"train": torch.utils.data.TensorDataset(torch.randn(999, 8))}
def build_model(): return torch.nn.Linear(8, 1)
def compute_loss(model, batch): return model(batch[0]).mean()
def on_step_after(): os._exit(0)
"""
_BARE = """
import accelerate
from recipe import *
accelerator, model = accelerate.Accelerator(), build_model()
loader = torch.utils.data.DataLoader(build_data()["train"], 128, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
accelerator.backward(compute_loss(model, next(iter(loader))))
optimizer.step()
on_step_after()
"""


def start(arguments: str | None) -> Figures:
    """The seconds that train.py takes with these arguments, or with None, a bare script."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "recipe.py").write_text(_RECIPE)
        Path(folder, "bare.py").write_text(_BARE)
        script = ["bare.py"] if arguments is None else [str(ROOT / "train.py"), *arguments.split()]
        began = time.perf_counter()
        subprocess.run([sys.executable, *script], cwd=folder, capture_output=True, check=True)
        return {"wall": time.perf_counter() - began}


_ROWS = 4000


def write_shards(folder: Path, count: int) -> None:
    """Each is about 17 MB, with 1,024 numbers a row."""
    pa, pq = peer("pyarrow"), peer("pyarrow.parquet")
    folder.mkdir()
    for number in range(count):
        values = np.random.standard_normal(_ROWS * 1024).astype(np.float32)
        table = pa.table({"x": pa.FixedSizeListArray.from_arrays(values, 1024)})
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=500)


def stream(folder: Path) -> None:
    """One pass over the shards."""
    files = sorted(map(str, folder.iterdir()))
    steps = len(files) * _ROWS // 10 - 201
    train_py(
        "--train.batch_size 10 --train.max_steps 1000000",
        build_data=lambda: {"train": peer("datasets").IterableDataset.from_parquet(files)},
        build_model=lambda: Net(steps),
        compute_loss=lambda model, batch: model(batch["x"][:, :64], (batch["x"][:, -1] > 0).long()),
    )
