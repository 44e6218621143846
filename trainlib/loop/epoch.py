"""The training loop."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderAdapter
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainlib.data.batches import GlobalBatch
from trainlib.data.global_batches import global_batches
from trainlib.data.resumable import can_resume
from trainlib.distributed.collectives import gather
from trainlib.distributed.processes import rank
from trainlib.distributed.unwrapping import unwrap
from trainlib.errors import UserError
from trainlib.loop.fp16 import refusing_scaled_gradients
from trainlib.loop.hooks import Hooks
from trainlib.loop.losses import split_scalars
from trainlib.loop.outputs import Columns, gather_parts, join
from trainlib.loop.progress import Progress
from trainlib.loop.step import train_step
from trainlib.loop.train_mode import wake_trained_parts
from trainlib.optim.modes import with_modes
from trainlib.optim.schedule import read_rates
from trainlib.seeding import (
    borrowing_generators,
    derive_seed,
    draw_seed,
    give_back_generators,
    seed_generators,
)

log = logging.getLogger("trainlib")


class MovingAverage(Protocol):
    """An average of the weights, such as a `ModelEma`."""

    def update(self) -> None: ...


def train_one_epoch(
    model: Any,
    loader: Iterable[Any],
    optimizer: Any,
    accelerator: Accelerator,
    *,
    scheduler: Any = None,
    ema: MovingAverage | None = None,
    progress: Progress | None = None,
    hooks: Hooks | None = None,
    step_fn: Callable[..., Mapping[str, Any]] = train_step,
    until: int | None = None,
    **step_options: Any,
) -> dict[str, float]:
    """Train from where `progress` stands to the end of the epoch, or of the run if that is sooner.

    It puts the model, and a schedule-free optimizer, into train mode. The global random
    generators, which it seeds for each step, are put back when it returns or raises.

    Args:
        model: The result of `prepare_model`, or a plain model if you pass `compute_loss`.
        loader: A loader from `build_loader` or `resumable`, a `DataLoader`, or any iterable of
            batches. The last, and a `DataLoader` of a stream, do not resume exactly.
        optimizer: A torch optimizer, or a list or a mapping of them.
        accelerator: The `Accelerator` of this process.
        scheduler: A scheduler, or a list of them, to step after every step. torch's
            `ReduceLROnPlateau` is stepped after the epoch instead, with the mean training loss.
        ema: A moving average of the weights, to update after each step.
        progress: The run's counters, which this advances. Without it, a call trains one whole
            epoch, and calls with the same `hooks` count their steps together.
        hooks: The hooks to call at each event, and the jobs to run between steps.
        step_fn: Makes a step, as `step_fn(model, batch, optimizer, accelerator, hooks=hooks,
            **step_options)`, and returns a mapping of figures to log. With one of your own,
            `model` and `optimizer` can be anything, such as pairs.
        until: Return once `progress.step` has reached this, without ending the run. The next call
            goes on from there, and may have another optimizer or another loader.
        **step_options: Passed to `step_fn`. The default takes `compute_loss` and `Step`'s options.

    Returns:
        The epoch's means of the loss, the gradient norm and the loss function's other scalars.
    """
    hooks, device = hooks or Hooks(), accelerator.device
    if until is not None and (progress is None or isinstance(loader, Iterator)):
        raise UserError("`until` needs a Progress, and a loader that can be read again.")
    if progress and getattr(loader, "given_seed", 0) is None:
        _keep_drawn_seed(loader, progress)
    progress = progress or _continue_counting(hooks, loader)
    hooks.shared.update(
        model=unwrap(model), optimizer=optimizer, accelerator=accelerator, progress=progress
    )
    schedulers, plateaus = _sort_schedulers(scheduler)
    with borrowing_generators(device):
        if not _start_epoch(progress, hooks, loader, until):
            return progress.meters.read_epoch()

        steps, means, waiting_since = _steps_of(loader), None, time.perf_counter()
        with refusing_scaled_gradients(accelerator.scaler):
            for batch in _remaining_batches(loader, accelerator, progress):
                began = time.perf_counter()
                batch.reseed("step", device)  # From the seed and this batch's number in the run.
                hooks.fire("step:before", batch=batch)
                batch.outputs = {} if hooks.wants_step_outputs else None
                is_left_out = progress.step + 1 in progress.steps_to_skip
                step = _leave_out if is_left_out else step_fn
                returned = step(model, batch, optimizer, accelerator, hooks=hooks, **step_options)

                result = _as_result(returned, batch)
                progress.advance()
                progress.meters.record(progress.step, result, read_rates(optimizer))
                for each in schedulers:
                    each.step()
                if ema and returned.get("skipped") is not True:  # Reading fp16's flag would sync.
                    ema.update()
                hooks.fire(
                    "step:after",
                    batch=batch,
                    loss=result.get("loss"),
                    monitors=result,
                    outputs=None if batch.outputs is None else _whole(batch.outputs, device),
                    data_seconds=began - waiting_since,
                    step_seconds=time.perf_counter() - began,
                    is_left_out=is_left_out,
                )

                if progress.step_in_epoch == steps:
                    means = _end_epoch(progress, hooks, loader, plateaus)
                else:
                    if progress.done or progress.step == until:
                        give_back_generators(device)  # Before the jobs, as in `_end_epoch`.
                    hooks.run_jobs(progress)
                    if progress.done or progress.step == until:
                        return progress.meters.read_epoch()
                waiting_since = time.perf_counter()
        return _end_epoch(progress, hooks, loader, plateaus) if means is None else means


def _keep_drawn_seed(loader: Any, progress: Progress) -> None:
    """Keep a loader's random seed in the Progress, since a resumed script draws another."""
    if not progress.step and not progress.loader_seeds:
        progress.loader_seeds = [loader.drawn_seed]
    loader.drawn_seed = progress.loader_seeds[0] if progress.loader_seeds else 0


def _steps_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # Also from a DataLoader whose sampler or stream has no length.
        return getattr(loader, "steps_per_epoch", None)


def _start_epoch(progress: Progress, hooks: Hooks, loader: Any, until: int | None) -> bool:
    """Returns whether there is anything to train."""
    _set_train_mode(hooks.shared["model"], hooks.shared["optimizer"])
    if progress.done:
        log.info(f"Nothing to train: progress ended at step {progress.step}.")
    hooks.run_jobs(progress)  # Those for the start, or those that an interruption left.
    if progress.done or (until is not None and progress.step >= until):
        return False
    if progress.step_in_epoch == 0:
        _fire_seeded("epoch:before", hooks, loader)
    return True


def _remaining_batches(loader: Any, accelerator: Accelerator, progress: Progress) -> Any:
    """A batch size that changes within an epoch repeats a few samples, and misses none."""
    sampler = getattr(loader, "batch_sampler", None)
    size = getattr(sampler, "batch_size", None)
    if size and progress.batch_size:
        progress.step_in_epoch = progress.step_in_epoch * progress.batch_size // size
    progress.batch_size = size
    if not progress.loader_seeds and can_resume(loader):
        progress.loader_seeds = gather(draw_seed(loader.generator))
    seeds = progress.loader_seeds or [0]  # A prepared loader is divided, so all need one order.
    seed = seeds[0 if isinstance(loader, DataLoaderAdapter) else rank() % len(seeds)]
    where = {"epoch": progress.epoch, "start": progress.step_in_epoch, "step": progress.step}
    return global_batches(loader, accelerator, seed=seed, **where)


def _leave_out(model: Any, batch: GlobalBatch, *_: Any, hooks: Hooks, **__: Any) -> dict[str, Any]:
    """The step function for a step of `train.skip_steps`."""
    progress, batch.outputs = hooks.shared["progress"], None
    progress.steps_to_skip.remove(progress.step + 1)
    log.info(f"Step {progress.step + 1} is left out, as train.skip_steps says.")
    return {"items": 0, "skipped": True}


def _set_train_mode(model: Any, optimizer: Any) -> None:
    if isinstance(model, nn.Module):
        wake_trained_parts(model)
        if not model.training:  # Otherwise, what hooks have put in eval mode stays so.
            model.train()
    for each in with_modes(optimizer):
        each.train()


def _fire_seeded(event: str, hooks: Hooks, loader: Any, **values: Any) -> None:
    if hasattr(loader, "seed"):
        seed = derive_seed(loader.seed, event, hooks.shared["progress"].epoch)
        seed_generators(seed, hooks.shared["accelerator"].device)
    hooks.fire(event, **values)


def _end_epoch(progress: Progress, hooks: Hooks, loader: Any, plateaus: Any) -> dict[str, float]:
    means = progress.meters.read_epoch()
    for each in plateaus:
        if "loss" not in means:
            raise UserError("ReduceLROnPlateau follows the loss, and no step has returned one.")
        each.step(means["loss"])
    _fire_seeded("epoch:after", hooks, loader, metrics=means)
    progress.epoch, progress.step_in_epoch = progress.epoch + 1, 0
    progress.meters.start_epoch()
    # A script that resumes from one of these jobs' checkpoints draws before it enters the loop.
    give_back_generators(hooks.shared["accelerator"].device)
    hooks.run_jobs(progress)
    return means


def _whole(outputs: dict[int, Columns], device: torch.device) -> Columns:
    return join(list(gather_parts(outputs, device).values()))


def _continue_counting(hooks: Hooks, loader: Any) -> Progress:
    """A Progress for one epoch, which starts at the step where the hooks' last one ended."""
    progress = Progress(_steps_of(loader))
    if (last := hooks.shared["progress"]) is not None:
        progress.step, progress.epoch, progress.jobs_done = last.step, last.epoch, last.jobs_done
    # Our loaders and prepared ones count their own epochs, and shuffle by that count.
    if hasattr(loader, "position"):
        progress.epoch, progress.step_in_epoch = loader.epoch, loader.position
        if last is None:
            progress.step = progress.epoch * (progress.steps_per_epoch or 0) + loader.position
    else:
        progress.epoch = int(getattr(loader, "iteration", progress.epoch))
    return progress


def _sort_schedulers(given: Any) -> tuple[list[Any], list[ReduceLROnPlateau]]:
    """Those to step after each step, and those that follow the loss."""
    listed = given if isinstance(given, list | tuple) else [given]
    # A prepared scheduler would step once for each process, so take the one inside.
    schedulers = [getattr(each, "scheduler", each) for each in listed if each is not None]
    plateaus = [each for each in schedulers if isinstance(each, ReduceLROnPlateau)]
    if any(each.mode == "max" for each in plateaus):
        raise UserError(
            "As `scheduler`, ReduceLROnPlateau follows the training loss, so its mode must be "
            "'min'. To follow another metric, leave it out and call its `step` yourself."
        )
    return [each for each in schedulers if each not in plateaus], plateaus


def _as_result(returned: Any, batch: GlobalBatch) -> dict[str, Any]:
    """The scalars that a step function returned, and the "items" that they are means over."""
    if not isinstance(returned, (dict, Mapping)):
        raise UserError(
            "A step function must return a mapping of figures to log, as Step.update does, "
            f"not {type(returned).__name__}."
        )
    result = split_scalars(returned)[0]
    if "items" not in result:
        result["items"] = sum(micro.samples for micro in batch.micro_batches)
    return result
