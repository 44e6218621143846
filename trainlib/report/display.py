"""What the user sees while a run goes on: the header, the progress bar and the rows."""

import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer
from tqdm import tqdm

from trainlib.data.batch_sampler import BatchSampler
from trainlib.distributed.accelerator import precision_of
from trainlib.distributed.fsdp import is_sharded
from trainlib.distributed.launcher import was_launched
from trainlib.distributed.unwrapping import optimizers_in, plain_name
from trainlib.errors import name_some
from trainlib.loop.hooks import Hooks
from trainlib.loop.progress import Progress
from trainlib.report.console import figure, log_details, show_table

log = logging.getLogger("trainlib")

# torch prints its advice from C++, where no filter reaches it.
_ON_TORCHS_ADVICE = (
    "torch may advise against find_unused_parameters. It keeps a resume exact; to do without, "
    "add --train.ddp.find_unused_parameters false"
)


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def show_header(
    accelerator: Accelerator,
    model: nn.Module,
    optimizer: Optimizer,
    sampler: BatchSampler,
    steps: int | None,
) -> None:
    device = accelerator.device.type
    if device == "cpu":
        device += f" ({_count(torch.get_num_threads(), 'thread')})"
    elif device == "cuda":
        device += f" ({torch.cuda.get_device_name()})"
    processes = _count(sampler.processes, "process", "es")
    size = sum(p.numel() for p in model.parameters())
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    frozen = f", {size - trained:,} of them frozen" if trained < size else ""
    sharded = ", sharded" if is_sharded(model) else ""
    lines = [
        ("device", f"{device}, {processes}, {precision_of(accelerator)}"),
        ("model", f"{type(model).__name__}, {size:,} parameters{frozen}{sharded}"),
        *_describe_optimizers(optimizer, model),
    ]
    cuts = f"{_count(sampler.micro_batches, 'micro-batch', 'es')} of {sampler.micro_batch_size}"
    passes = f"{_count(sampler.passes, 'pass', 'es')} on each process"
    epoch = f"{sampler.size:,} samples, {_count(sampler.steps, 'step')} an epoch"
    lines.append(("batch", f"{sampler.batch_size} in {cuts}, {passes}"))
    lines.append(
        ("length", f"{epoch}, {steps:,} in all" if sampler.size else f"{steps:,} steps of a stream")
    )
    finds_unused = getattr(accelerator.ddp_handler, "find_unused_parameters", False)
    if finds_unused and sampler.processes > 1 and accelerator.device.type != "cpu" and not sharded:
        lines.append(("ddp", _ON_TORCHS_ADVICE))
    show_table([*lines, *_on_stopping(gigabytes=12 * trained / 1e9)])  # With Adam's two moments.
    log_details(str(model))


def _on_stopping(gigabytes: float) -> Iterator[tuple[str, str]]:
    """A launcher kills what is still saving some seconds after Ctrl-C. A disk takes 0.2 GB/s."""
    seconds, cure = 5, "start the script with python"
    if "TORCHELASTIC_RUN_ID" in os.environ:
        seconds = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30))
        cure = "raise TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    if was_launched() and gigabytes > 0.2 * seconds:
        waits = f"the launcher waits {seconds} s, maybe too little to save {gigabytes:.1f} GB"
        yield "stopping", f"after Ctrl-C or SIGTERM {waits}; to allow more, {cure}"


def _describe_optimizers(optimizer: Optimizer, model: nn.Module) -> Iterator[tuple[str, str]]:
    names = {id(parameter): plain_name(name) for name, parameter in model.named_parameters()}
    for title, member in optimizers_in(optimizer).items():
        text = type(member).__name__
        if title:  # One of several, so say what went where.
            trained = [p for g in member.param_groups for p in g["params"] if p.requires_grad]
            held = [names.get(id(p), "?") for p in trained]
            text = f"{title}: {text}, for {name_some(_patterns(held), 12) or 'nothing yet'}"
            log_details(f"The optimizer '{title}' trains: {', '.join(held)}")
        yield "optimizer", text
        for index, group in enumerate(member.param_groups):
            size = _count(sum(p.numel() for p in group["params"] if p.requires_grad), "parameter")
            lr, decay = group.get("initial_lr", group.get("lr")), group.get("weight_decay") or 0
            rate = "its own lr" if lr is None else f"lr {lr:.3g}"
            yield "", f"{group.get('name', index)}: {size}, {rate}, decay {decay:.3g}"


def _patterns(names: list[str]) -> list[str]:
    """Names that differ only in the number of their block are shown as one: blocks.*.weight."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\.\d+\.", ".*.", name, count=1), []).append(name)
    return [pattern if len(each) > 1 else each[0] for pattern, each in alike.items()]


class Display:
    """A progress bar on a terminal and plain lines elsewhere, and a row for each validation."""

    def __init__(self, hooks: Hooks, progress: Progress) -> None:
        self._progress, self._row = progress, dict[str, float]()
        self._first_step, self._began, self._samples = progress.step, time.monotonic(), 0
        self._bar: tqdm[Any] | None = None
        self._columns: list[str] = []
        if log.isEnabledFor(logging.INFO) and sys.stdout.isatty():  # The launcher pipes stderr.
            self._bar = tqdm(
                total=progress.total_steps,
                initial=progress.step,
                file=sys.stdout,
                leave=False,
                dynamic_ncols=True,
                bar_format="{percentage:3.0f}%|{bar}| {desc}",
            )
            hooks.on("step:after")(self._advance)

    def _advance(self, batch: Any, loss: Any) -> None:
        assert self._bar is not None
        self._samples += batch.samples
        if self._bar.update():
            row = {"time/samples_per_second": self._samples / (time.monotonic() - self._began)}
            row |= self._row | self._progress.meters.rates
            if loss is not None and getattr(loss, "is_cpu", True):  # A GPU's is that of the log.
                row["train/loss"] = float(loss)
            self._bar.set_description_str(self._status(row))

    def _status(self, row: Mapping[str, float]) -> str:
        step, total = self._progress.step, self._progress.total_steps or 0
        pace = (time.monotonic() - self._began) / max(step - self._first_step, 1)
        parts = [f"step {step}/{total}"]
        if "train/loss" in row:
            parts.append(f"loss {figure(row['train/loss'])}")
        if "lr" in row:
            parts.append(f"lr {row['lr']:.2e}")
        for unit in ("samples", "items"):
            if speed := row.get(f"time/{unit}_per_second"):
                parts.append(f"{speed:,.{0 if speed >= 100 else 1}f} {unit}/s")
        if "memory/peak_gb" in row:
            parts.append(f"{row['memory/peak_gb']:.1f} GB")
        return "  ".join([*parts, f"{tqdm.format_interval(pace * max(total - step, 0))} left"])

    def training(self, row: Mapping[str, float], *, quietly: bool) -> None:
        self._row = dict(row)
        if self._bar is None and not quietly:
            log.info(self._status(row))

    def validation(self, epoch: int, metrics: Mapping[str, float], is_best: bool) -> None:
        """The headings are printed again when the columns change."""
        cells = {"epoch": str(epoch), "step": str(self._progress.step)}
        if "train/loss" in self._row:
            cells["train/loss"] = figure(self._row["train/loss"])
        cells |= {name: figure(value) for name, value in metrics.items()}
        widths = [max(len(name), 8) for name in cells]
        if self._columns != list(cells):
            self._columns = list(cells)
            log.info("  ".join(map(str.rjust, cells, widths)))
        row = "  ".join(map(str.rjust, cells.values(), widths))
        log.info(f"{row}  best" if is_best else row)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
