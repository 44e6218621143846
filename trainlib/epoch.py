"""The training loop."""

import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

from accelerate import Accelerator
from torch import nn

from trainlib.batches import GlobalBatch, global_batches, next_epoch
from trainlib.ema import ModelEma
from trainlib.hooks import Hooks
from trainlib.losses import split_scalars
from trainlib.progress import Progress
from trainlib.rates import read_rates
from trainlib.seeding import derive_seed, seed_generators
from trainlib.step import train_step
from trainlib.wrapping import unwrap


def train_one_epoch(
    model: Any,
    loader: Iterable[Any],
    optimizer: Any,
    accelerator: Accelerator,
    *,
    scheduler: Any = None,
    ema: ModelEma | None = None,
    progress: Progress | None = None,
    hooks: Hooks | None = None,
    step_fn: Callable[..., Mapping[str, Any]] = train_step,
    **step_options: Any,
) -> dict[str, float]:
    """Train from where `progress` stands to the end of the epoch or the run. Returns the means.

    Each step is `step_fn(model, batch, optimizer, accelerator, hooks=hooks, **step_options)`; see
    `train_step` for the options. With a `step_fn` of your own, `model` and `optimizer` can be
    anything, such as pairs. `scheduler`, or each of a list, is stepped after every step.
    """
    hooks, device, plain = hooks or Hooks(), accelerator.device, unwrap(model)
    if progress is None:
        progress = Progress(len(loader) if isinstance(loader, Sized) else None)
        progress.epoch = next_epoch(loader)
    hooks.shared.update(
        model=plain, optimizer=optimizer, accelerator=accelerator, progress=progress
    )
    schedulers = scheduler if isinstance(scheduler, list | tuple) else [scheduler]
    # A prepared scheduler would step once for each process, so take the one inside.
    schedulers = [getattr(each, "scheduler", each) for each in schedulers if each is not None]
    if isinstance(plain, nn.Module) and not plain.training:  # Leave frozen submodules as they are.
        plain.train()

    def fire_epoch(event: str, **values: Any) -> None:
        if hasattr(loader, "seed"):
            seed_generators(derive_seed(loader.seed, event, progress.epoch), device)
        hooks.fire(event, **values)

    def end_epoch() -> dict[str, float]:
        means = progress.meters.read_epoch()
        fire_epoch("epoch:after", metrics=means)
        progress.epoch, progress.step_in_epoch = progress.epoch + 1, 0
        progress.meters.start_epoch()
        hooks.run_jobs(progress)
        return means

    if progress.done:
        warnings.warn(f"Nothing to train: progress ended at step {progress.step}.", stacklevel=2)
    hooks.run_jobs(progress)  # Those for the start, or those that an interruption left.
    if progress.done:
        return progress.meters.read_epoch()
    if progress.step_in_epoch == 0:
        fire_epoch("epoch:before")
    steps, means = len(loader) if isinstance(loader, Sized) else None, None
    waiting_since = time.perf_counter()
    epoch, start = progress.epoch, progress.step_in_epoch
    for batch in global_batches(loader, accelerator, epoch=epoch, start=start):
        began = time.perf_counter()
        if step_fn is not train_step or hooks.has("step:before"):  # train_step seeds for itself.
            batch.reseed("step", device)
            hooks.fire("step:before", batch=batch)

        returned = step_fn(model, batch, optimizer, accelerator, hooks=hooks, **step_options)

        result = returned if step_fn is train_step else _as_result(returned, batch)
        progress.advance()
        progress.meters.record(progress.step, result, read_rates(optimizer))
        for each in schedulers:
            each.step()
        if ema and returned.get("skipped") is not True:  # Reading fp16's flag would need a sync.
            ema.update()
        hooks.fire(
            "step:after",
            batch=batch,
            loss=result.get("loss"),
            monitors=result,
            data_seconds=began - waiting_since,
            step_seconds=time.perf_counter() - began,
        )

        if progress.step_in_epoch == steps:
            means = end_epoch()
        else:
            hooks.run_jobs(progress)
            if progress.done:
                return progress.meters.read_epoch()
        waiting_since = time.perf_counter()
    return end_epoch() if means is None else means


def _as_result(returned: Mapping[str, Any], batch: GlobalBatch) -> dict[str, Any]:
    """What another `step_fn` returned, in the form that `train_step` gives."""
    return {"items": sum(m.samples for m in batch.micro_batches)} | split_scalars(returned)[0]
