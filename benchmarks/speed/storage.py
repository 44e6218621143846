"""Finishing, saving, resuming and loading, against `torch.save` and `torch.load`, in CPU time."""

import json
import resource
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median as median_of
from typing import Any

import torch
from torch import Tensor, nn

import trainlib as tl

from .trials import Figures, Rows, entry, in_turns, median, ratio, report, train_py

# The number and the width of a model's layers. With AdamW's moments, the first has 500 MB of state.
_MODELS = {"500 MB of state": (10, 2048), "2,000 small tensors": (1000, 16)}


def _build_model(layers: int, width: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def _compute_loss(model: nn.Module, batch: Tensor) -> Tensor:
    loss: Tensor = (model(batch) - batch.sin()).square().mean()
    return loss


def _train(options: str, layers: int, width: int, **hooks: Any) -> None:
    """Run train.py on epochs of one step."""
    train_py(
        f"--log.level error {options}",
        build_data=lambda: {"train": torch.randn(4, width), "val": torch.randn(4, width)},
        build_model=lambda: _build_model(layers, width),
        compute_loss=_compute_loss,
        **hooks,
    )


def _after_one_step(layers: int, width: int) -> dict[str, Any]:
    """Return a model and its optimizer, which has its moments."""
    model = _build_model(layers, width)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    _compute_loss(model, torch.randn(4, width)).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def _start_clock() -> float:
    """Return the CPU time, after using and freeing 2 GB of memory.

    On a virtual machine, memory that has been idle takes ten times as long to write to.
    """
    torch.ones(2**29)
    return time.process_time()


def _seconds(work: Callable[[], object]) -> float:
    began = _start_clock()
    work()
    return time.process_time() - began


def _row(
    work: str, ours: list[Figures], theirs: list[Figures], key: str = "cpu"
) -> tuple[str, str, str]:
    return work, ratio(ours, theirs, key), f"{median(ours, key):.3f} / {median(theirs, key):.3f} s"


def finish_rows(rounds: int, scratch: Path) -> Rows:
    shape = _MODELS["500 MB of state"]
    contenders = {"ours": entry(trainlib_finish, *shape), "theirs": entry(torch_finish, *shape)}
    ours, theirs = in_turns(contenders, rounds).values()
    work = "From the last step to the end, with 500 MB of state: trainlib / `torch.save`"
    yield _row(work, ours, theirs)


def trainlib_finish(layers: int, width: int) -> None:
    steps: list[float] = []
    _train("--train.epochs 1", layers, width, on_step_after=lambda: steps.append(_start_clock()))
    report(cpu=time.process_time() - steps[-1])


def torch_finish(layers: int, width: int) -> None:
    """Validate, and save the best weights and a checkpoint."""
    objects = _after_one_step(layers, width)
    began = _start_clock()
    with torch.no_grad():
        _compute_loss(objects["model"], torch.randn(4, width))
    torch.save(objects["model"].state_dict(), "best.pt")
    _torch_save(objects)
    report(cpu=time.process_time() - began)


def long_run_rows(rounds: int, scratch: Path) -> Rows:
    contenders = {"long": entry(resume_after, 300_000), "short": entry(resume_after, 300)}
    long, short = in_turns(contenders, rounds).values()
    yield (
        "Peak memory of a resume: with 300,000 logged rows / with 300",
        ratio(long, short, "memory"),
        f"{median(long, 'memory') / 1e6:.0f} / {median(short, 'memory') / 1e6:.0f} MB, "
        f"in {median(long, 'cpu'):.2f} / {median(short, 'cpu'):.2f} s",
    )
    contenders = {"many": entry(save_beside, 1000), "few": entry(save_beside, 3)}
    many, few = in_turns(contenders, rounds).values()
    yield (
        "A small step and its save: with 1,000 checkpoints kept / with 3",
        ratio(many, few, "cpu"),
        f"{median(many, 'cpu') * 1e3:.1f} / {median(few, 'cpu') * 1e3:.1f} ms",
    )


def resume_after(rows: int) -> None:
    """Resume a run that has logged so many rows before its checkpoint."""
    _train("--train.epochs 1", 1, 4)
    file = Path("run/metrics.jsonl")
    own_rows = file.read_text()
    line = json.dumps(tl.read_history("run")[0] | {"step": 0}) + "\n"
    with file.open("w") as stream:
        stream.writelines(line for _ in range(rows))
        stream.write(own_rows)
    began = time.process_time()
    _train("--train.epochs 2 --resume latest", 1, 4)
    cpu = time.process_time() - began
    report(cpu=cpu, memory=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def save_beside(kept: int) -> None:
    """Save after each step, and time the 50 steps that follow so many checkpoints."""
    moments: list[float] = []
    _train(
        f"--train.epochs {kept + 51} --eval.every 100% --checkpoint.every 1 --checkpoint.keep null",
        layers=1,
        width=4,
        on_step_before=lambda: moments.append(time.process_time()),
    )
    report(cpu=median_of(after - before for before, after in pairwise(moments[kept:])))


def state_rows(rounds: int, scratch: Path) -> Rows:
    for name, shape in _MODELS.items():
        works = {"ours": trainlib_state, "theirs": torch_state}
        contenders = {who: entry(work, *shape) for who, work in works.items()}
        ours, theirs = in_turns(contenders, rounds).values()
        yield _row(f"Saving {name}: `save_state` / `torch.save`", ours, theirs, "save")
        yield _row(f"Loading {name}: `load_state` / `torch.load`", ours, theirs, "load")


def trainlib_state(layers: int, width: int) -> None:
    objects = _after_one_step(layers, width)
    save = _seconds(partial(tl.save_state, "last", objects))
    report(save=save, load=_seconds(partial(tl.load_state, "last", objects)))


def torch_state(layers: int, width: int) -> None:
    objects = _after_one_step(layers, width)
    save = _seconds(partial(_torch_save, objects))
    report(save=save, load=_seconds(partial(_torch_load, objects)))


def _torch_save(objects: dict[str, Any]) -> None:
    torch.save({name: each.state_dict() for name, each in objects.items()}, "last.pt")


def _torch_load(objects: dict[str, Any]) -> None:
    for name, state in torch.load("last.pt").items():
        objects[name].load_state_dict(state)
