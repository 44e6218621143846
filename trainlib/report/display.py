"""What the user sees during a run: the header, the progress bar and the rows."""

import logging
import math
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NoReturn

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

from trainlib.data.batch_sampler import BatchSampler
from trainlib.data.batches import GlobalBatch
from trainlib.distributed.accelerator import precision_of
from trainlib.distributed.fsdp import is_sharded
from trainlib.distributed.launcher import was_launched
from trainlib.distributed.unwrapping import optimizers_in, plain_name
from trainlib.errors import name_some
from trainlib.loop.hooks import Hooks
from trainlib.loop.progress import Progress
from trainlib.report.console import console_width, format_metric, log_details, show_table, wrap

log = logging.getLogger("trainlib")

Line = tuple[str, str]  # A title and a text, as `show_table` takes them.

_ROOM_FOR_THE_BAR = 18  # Columns: the percentage, and a bar of at least ten.

# torch prints its advice from C++, where no filter reaches it.
_UNUSED_PARAMETERS_NOTE = (
    "torch may advise against find_unused_parameters. It keeps a resume exact; to do without, "
    "add --train.ddp.find_unused_parameters false"
)


def _count(number: int, noun: str, plural: str = "s") -> str:
    """Return a number with its noun, as in "1 step" or "2,000 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def show_header(
    accelerator: Accelerator,
    model: nn.Module,
    optimizer: Optimizer,
    sampler: BatchSampler,
    steps: int | None,
) -> None:
    """Log the table that opens a run: its device, model, optimizers, batch and length."""
    size = sum(p.numel() for p in model.parameters())
    trainable = _count_trainable(model.parameters())
    frozen = f", {size - trainable:,} of them frozen" if trainable < size else ""
    sharded = ", sharded" if is_sharded(model) else ""
    device = accelerator.device
    processes = _count(sampler.processes, "process", "es")
    micro_batches = _count(sampler.micro_batches, "micro-batch", "es")
    passes = _count(sampler.passes, "pass", "es")
    batch = f"{sampler.batch_size} in {micro_batches} of {sampler.micro_batch_size}"
    if sampler.size:
        epoch = _count(sampler.steps, "step")
        length = f"{sampler.size:,} samples, {epoch} an epoch, {steps:,} in all"
    else:
        length = f"{steps:,} steps of a stream"
    lines = [
        ("device", f"{_describe_device(device)}, {processes}, {precision_of(accelerator)}"),
        ("model", f"{type(model).__name__}, {size:,} parameters{frozen}{sharded}"),
        *_describe_optimizers(optimizer, model),
        ("batch", f"{batch}, {passes} on each process"),
        ("length", length),
    ]
    finds_unused = getattr(accelerator.ddp_handler, "find_unused_parameters", False)
    if finds_unused and sampler.processes > 1 and device.type != "cpu" and not sharded:
        lines.append(("ddp", _UNUSED_PARAMETERS_NOTE))
    # A checkpoint has 12 bytes for a trainable weight: the weight, and Adam's two moments.
    lines += _warn_of_slow_save(gigabytes=12 * trainable / 1e9)
    show_table(lines)
    log_details(str(model))


def _count_trainable(parameters: Iterable[Tensor]) -> int:
    return sum(p.numel() for p in parameters if p.requires_grad)


def _describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({_count(torch.get_num_threads(), 'thread')})"
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name()})"
    return device.type


def _warn_of_slow_save(gigabytes: float) -> Iterator[Line]:
    """Yield a line if, after Ctrl-C, the launcher may kill the run before it saves that much."""
    seconds = 5
    fix = "start the script with python"
    if "TORCHELASTIC_RUN_ID" in os.environ:
        seconds = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30))
        fix = "raise TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    if was_launched() and gigabytes > 0.2 * seconds:  # A disk writes about 0.2 GB/s.
        yield (
            "stopping",
            f"after Ctrl-C or SIGTERM the launcher waits {seconds} s, maybe too little to save "
            f"{gigabytes:.1f} GB; to allow more, {fix}",
        )


def _describe_optimizers(optimizer: Optimizer, model: nn.Module) -> Iterator[Line]:
    """Yield a line for each optimizer, followed by one for each of its parameter groups."""
    name_by_id = {id(parameter): plain_name(name) for name, parameter in model.named_parameters()}
    for title, member in optimizers_in(optimizer).items():
        text = type(member).__name__
        if title:  # It is one of several, so say which parameters it has.
            names = []
            for group in member.param_groups:
                names += [name_by_id.get(id(p), "?") for p in group["params"] if p.requires_grad]
            text = f"{title}: {text}, for {name_some(_abbreviate(names), 12) or 'nothing yet'}"
            log_details(f"The optimizer '{title}' trains: {', '.join(names)}")
        yield "optimizer", text
        for index, group in enumerate(member.param_groups):
            size = _count(_count_trainable(group["params"]), "parameter")
            lr = group.get("initial_lr", group.get("lr"))
            rate = "its own lr" if lr is None else f"lr {lr:.3g}"
            decay = group.get("weight_decay") or 0
            yield "", f"{group.get('name', index)}: {size}, {rate}, decay {decay:.3g}"


def _abbreviate(names: list[str]) -> list[str]:
    """Merge the names that differ only in the number of their block, as in blocks.*.weight."""
    by_pattern: dict[str, list[str]] = {}
    for name in names:
        pattern = re.sub(r"\.\d+\.", ".*.", name, count=1)
        by_pattern.setdefault(pattern, []).append(name)
    return [pattern if len(alike) > 1 else alike[0] for pattern, alike in by_pattern.items()]


def _fits(text: str, *, beside: int) -> bool:
    """Return whether a line of the console holds the text and that many more columns."""
    return len(text) + beside <= (console_width() or math.inf)


class Display:
    """A progress bar, or plain lines in a pipe or a file, and a row for each validation."""

    def __init__(self, hooks: Hooks, progress: Progress) -> None:
        self._progress = progress
        self._last_row: Mapping[str, float] = {}  # The training row that was logged last.
        # The speed is measured over this launch alone.
        self._first_step = progress.step
        self._began = time.monotonic()
        self._samples = 0
        self._bar: tqdm[NoReturn] | None = None
        self._headings = ""
        if log.isEnabledFor(logging.INFO) and console_width():
            self._bar = tqdm(
                total=progress.total_steps,
                initial=progress.step,
                file=sys.stdout,  # The launcher pipes stderr.
                leave=False,
                ncols=console_width(),
                desc=self._status({}),
                bar_format="{percentage:3.0f}%|{bar}| {desc}",
            )
            hooks.on("step:after")(self._advance)

    def _advance(self, batch: GlobalBatch, loss: Tensor | float | None) -> None:
        """Move the bar by a step, and renew its text whenever tqdm redraws it."""
        assert self._bar is not None
        self._samples += batch.samples
        if self._bar.update():
            speed = self._samples / (time.monotonic() - self._began)
            row = {
                "time/samples_per_second": speed,
                **self._last_row,
                **self._progress.meters.rates,
            }
            # Reading a loss on a GPU would wait for it, so there the last logged one is shown.
            if loss is not None and getattr(loss, "is_cpu", True):
                row["train/loss"] = float(loss)
            self._bar.ncols = console_width()  # The window may have been resized.
            self._bar.set_description_str(self._status(row))

    def _status(self, row: Mapping[str, float]) -> str:
        """Return one line with the step, the row's main metrics and the time that is left.

        The metrics are in order of importance. The last ones give way to the bar.
        """
        step = self._progress.step
        total = self._progress.total_steps or 0
        parts = [f"step {step}/{total}"]
        if "train/loss" in row:
            parts.append(f"loss {format_metric(row['train/loss'])}")
        for unit in ("samples", "items"):
            speed = row.get(f"time/{unit}_per_second")
            if speed:
                decimals = 0 if speed >= 100 else 1
                parts.append(f"{speed:,.{decimals}f} {unit}/s")
        if "lr" in row:
            parts.append(f"lr {row['lr']:.2e}")
        if "memory/peak_gb" in row:
            parts.append(f"{row['memory/peak_gb']:.1f} GB")
        seconds_per_step = (time.monotonic() - self._began) / max(step - self._first_step, 1)
        parts.append(f"{tqdm.format_interval(seconds_per_step * max(total - step, 0))} left")
        while len(parts) > 2 and not _fits("  ".join(parts), beside=_ROOM_FOR_THE_BAR):
            del parts[-2]
        return "  ".join(parts)

    def training(self, row: Mapping[str, float], *, quietly: bool) -> None:
        """Remember a training row. Where there is no bar, also print it, unless `quietly`."""
        self._last_row = dict(row)
        if self._bar is not None:  # A row of the table will redraw it, so it must not lag behind.
            self._bar.set_description_str(self._status(row), refresh=False)
        elif not quietly:
            log.info(self._status(row))

    def validation(self, epoch: int, metrics: Mapping[str, float], is_best: bool) -> None:
        """Print a row of the validation table, below new headings if the columns have changed.

        If the console is too narrow for the table, each value follows its name instead.
        """
        cells = {"epoch": str(epoch), "step": str(self._progress.step)}
        if "train/loss" in self._last_row:
            cells["train/loss"] = format_metric(self._last_row["train/loss"])
        cells |= {name: format_metric(value) for name, value in metrics.items()}
        mark = "  best" if is_best else ""
        widths = [max(len(name), 8) for name in cells]
        headings = "  ".join(map(str.rjust, cells, widths))
        if not _fits(headings, beside=len("  best")):
            log.info(wrap("  ".join(map(" ".join, cells.items())) + mark, indent=4))
            return
        if headings != self._headings:
            self._headings = headings
            log.info(headings)
        log.info("  ".join(map(str.rjust, cells.values(), widths)) + mark)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
