"""The training loop.

A step that is "left out" is listed in `progress.steps_to_skip`: its batch is fetched and counted,
but the model never sees it. A step is "skipped" if its update is dropped, for that or any reason.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderAdapter
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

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
from trainlib.loop.outputs import gather_parts, join
from trainlib.loop.progress import Progress
from trainlib.loop.step import train_step
from trainlib.loop.train_mode import set_trainable_to_train_mode
from trainlib.optim.modes import optimizers_with_modes
from trainlib.optim.rates import read_rates
from trainlib.seeding import (
    borrowing_generators,
    derive_seed,
    draw_seed,
    restore_callers_generators,
    seed_generators,
)

log = logging.getLogger("trainlib")


class Scheduler(Protocol):
    """A learning-rate scheduler: one of torch's, or the result of `build_scheduler`."""

    def step(self) -> object: ...


class MovingAverage(Protocol):
    """An average of the weights, such as a `ModelEma`."""

    def update(self) -> None: ...


def train_one_epoch(
    model: nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module],
    loader: Iterable[Any],
    optimizer: Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer],
    accelerator: Accelerator,
    *,
    scheduler: Scheduler | LRScheduler | Sequence[Scheduler | LRScheduler] | None = None,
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
            **step_options)`, and returns a mapping of scalars to log. With a custom one, `model`
            and `optimizer` can be anything, such as pairs.
        until: Return once `progress.step` has reached this, without ending the run. The next call
            continues from there, and may have another optimizer or another loader.
        **step_options: Passed to `step_fn`. The default takes `compute_loss` and `Step`'s options.

    Returns:
        The epoch's means of the loss, the gradient norm and the loss function's other scalars.
    """
    if until is not None and (progress is None or isinstance(loader, Iterator)):
        raise UserError("`until` needs a Progress, and a loader that can be read again.")
    last_step = math.inf if until is None else until
    device = accelerator.device
    step_schedulers, plateau_schedulers = _split_schedulers(scheduler)
    hooks = hooks or Hooks()
    if progress is None:
        progress = _progress_for_one_epoch(loader, previous=hooks.shared["progress"])
    else:
        _keep_drawn_seed(loader, progress)
    plain_model = unwrap(model)
    hooks.shared.update(
        model=plain_model, optimizer=optimizer, accelerator=accelerator, progress=progress
    )

    with borrowing_generators(device), refusing_scaled_gradients(accelerator.scaler):
        _set_train_mode(plain_model, optimizer)
        if progress.done:
            log.info(f"Nothing to train: progress ended at step {progress.step}.")
        hooks.run_jobs(progress)  # Those that are due at the start, or that an interruption left.
        if progress.done or progress.step >= last_step:
            return progress.meters.read_epoch()
        if progress.step_in_epoch == 0:
            _seed_epoch_event("epoch:before", loader, progress, device)
            hooks.fire("epoch:before")

        steps_per_epoch = _steps_per_epoch(loader)  # Only now, since a hook may change it.
        epoch_means = None
        data_start = time.perf_counter()
        for batch in _remaining_batches(loader, accelerator, progress):
            step_start = time.perf_counter()
            batch.reseed("step", device)  # From the seed and this batch's number in the run.
            hooks.fire("step:before", batch=batch)

            # Forward, backward and update.
            is_left_out = progress.step + 1 in progress.steps_to_skip
            # The step collects the model's outputs in this dict. None tells it not to.
            batch.outputs = {} if hooks.wants_step_outputs and not is_left_out else None
            if is_left_out:
                result = _leave_step_out(progress)
            else:
                result = step_fn(model, batch, optimizer, accelerator, hooks=hooks, **step_options)

            # Count the step, and move the learning rate and the average of the weights.
            scalars = _scalars_to_log(result, batch)
            progress.advance()
            progress.meters.record(progress.step, scalars, read_rates(optimizer))
            for step_scheduler in step_schedulers:
                step_scheduler.step()
            # A skipped step leaves the average alone, except after an fp16 overflow: "skipped" is
            # then a tensor, and reading it would wait for the GPU.
            if ema and result.get("skipped") is not True:
                ema.update()

            outputs = None
            if batch.outputs is not None:
                outputs = join(list(gather_parts(batch.outputs, device).values()))
            hooks.fire(
                "step:after",
                batch=batch,
                loss=scalars.get("loss"),
                monitors=scalars,
                outputs=outputs,
                data_seconds=step_start - data_start,
                step_seconds=time.perf_counter() - step_start,
                is_left_out=is_left_out,
            )

            # Run the jobs that are due, such as validation and saving.
            if progress.step_in_epoch == steps_per_epoch:
                # No `break`: a loader finishes its own epoch when it is asked for one more batch.
                epoch_means = _end_epoch(loader, progress, hooks, plateau_schedulers, device)
            else:
                if progress.done or progress.step == last_step:
                    restore_callers_generators(device)  # For the same reason as in `_end_epoch`.
                hooks.run_jobs(progress)
                # Test again, since a job may have stopped the run.
                if progress.done or progress.step == last_step:
                    return progress.meters.read_epoch()
            data_start = time.perf_counter()

        if epoch_means is None:  # The loader has no length, or ran out before it.
            epoch_means = _end_epoch(loader, progress, hooks, plateau_schedulers, device)
        return epoch_means


def _steps_per_epoch(loader: Any) -> int | None:
    """Return the loader's number of batches, or None if that is not known."""
    try:
        return len(loader)
    except TypeError:  # Also from a DataLoader whose sampler or stream has no length.
        return getattr(loader, "steps_per_epoch", None)


def _split_schedulers(given: Any) -> tuple[list[Scheduler], list[ReduceLROnPlateau]]:
    """Return the schedulers to step after each step, and those to step with an epoch's loss."""
    step_schedulers = []
    plateau_schedulers = []
    for scheduler in given if isinstance(given, list | tuple) else [given]:
        # Accelerate's wrapper would step once for each process, so take the scheduler inside it.
        scheduler = getattr(scheduler, "scheduler", scheduler)
        if isinstance(scheduler, ReduceLROnPlateau):
            if scheduler.mode == "max":
                raise UserError(
                    "As `scheduler`, ReduceLROnPlateau follows the training loss, so its mode must "
                    "be 'min'. To follow another metric, leave it out and call its `step` yourself."
                )
            plateau_schedulers.append(scheduler)
        elif scheduler is not None:
            step_schedulers.append(scheduler)
    return step_schedulers, plateau_schedulers


def _progress_for_one_epoch(loader: Any, previous: Progress | None) -> Progress:
    """Build a Progress for a caller that passed none.

    Its counters continue from `previous`, the Progress of the last call with the same hooks.
    """
    progress = Progress(_steps_per_epoch(loader))
    if previous is not None:
        progress.step = previous.step
        progress.epoch = previous.epoch
        progress.jobs_done = previous.jobs_done
    # A loader that counts its own epochs shuffles by that count, so its count wins.
    if hasattr(loader, "position"):  # One of ours, which may have been resumed mid-epoch.
        progress.epoch = loader.epoch
        progress.step_in_epoch = loader.position
        if previous is None:
            progress.step = progress.epoch * (progress.steps_per_epoch or 0) + loader.position
    elif hasattr(loader, "iteration"):  # One that Accelerate has prepared.
        progress.epoch = int(loader.iteration)
    return progress


def _keep_drawn_seed(loader: Any, progress: Progress) -> None:
    """Make a loader of ours that was given no seed use the same one for the whole run.

    Such a loader draws a seed when it is built, so a resumed script would draw another. The first
    is therefore kept in `progress`. A checkpoint that holds none was trained with the seed 0.
    """
    if getattr(loader, "given_seed", 0) is None:  # Other loaders do not have this attribute.
        if progress.step == 0 and not progress.loader_seeds:
            progress.loader_seeds = [loader.drawn_seed]
        loader.drawn_seed = progress.loader_seeds[0] if progress.loader_seeds else 0


def _set_train_mode(model: object, optimizer: object) -> None:
    """Put the model, and any optimizer that has a train mode, into train mode."""
    if isinstance(model, nn.Module):
        set_trainable_to_train_mode(model)
        # On a model that is training already, `train` would undo a hook's `eval` of a submodule.
        if not model.training:
            model.train()
    for schedule_free in optimizers_with_modes(optimizer):
        schedule_free.train()


def _remaining_batches(
    loader: Any, accelerator: Accelerator, progress: Progress
) -> Iterator[GlobalBatch]:
    """Return the batches of the current epoch, from `progress.step_in_epoch` on.

    It also records in `progress` what a resume needs to find the same place in the loader: the
    batch size and the seeds.
    """
    sampler = getattr(loader, "batch_sampler", None)
    batch_size = getattr(sampler, "batch_size", None)
    if batch_size and progress.batch_size:
        # The batch size may have changed. Rounding down repeats a few samples, and misses none.
        progress.step_in_epoch = progress.step_in_epoch * progress.batch_size // batch_size
    progress.batch_size = batch_size

    # A DataLoader has no seed to repeat its order by, so each process draws one for the run.
    if not progress.loader_seeds and can_resume(loader):
        progress.loader_seeds = gather(draw_seed(loader.generator))
    seeds = progress.loader_seeds or [0]
    # A prepared loader divides one order among the processes, so they all need the same seed.
    seed = seeds[0 if isinstance(loader, DataLoaderAdapter) else rank() % len(seeds)]
    return global_batches(
        loader,
        accelerator,
        seed=seed,
        epoch=progress.epoch,
        start=progress.step_in_epoch,
        step=progress.step,
    )


def _leave_step_out(progress: Progress) -> Mapping[str, Any]:
    """Take the coming step off `progress.steps_to_skip`, and return the result of no update."""
    step = progress.step + 1
    progress.steps_to_skip.remove(step)
    log.info(f"Step {step} is left out: it is one of the steps to skip (train.skip_steps).")
    return {"items": 0, "skipped": True}


def _scalars_to_log(result: object, batch: GlobalBatch) -> dict[str, Any]:
    """Return the scalars in a step function's result, and the "items" that they are means over."""
    if not isinstance(result, (dict, Mapping)):  # `dict` first, since an ABC is slow to check.
        raise UserError(
            "A step function must return a mapping of scalars to log, as Step.update does, "
            f"not {type(result).__name__}."
        )
    scalars, _ = split_scalars(result)
    if "items" not in scalars:
        scalars["items"] = sum(micro.samples for micro in batch.micro_batches)
    return scalars


def _end_epoch(
    loader: Iterable[Any],
    progress: Progress,
    hooks: Hooks,
    plateau_schedulers: list[ReduceLROnPlateau],
    device: torch.device,
) -> dict[str, float]:
    """Fire "epoch:after", count the epoch, run the jobs that are due, and return its means."""
    means = progress.meters.read_epoch()
    for scheduler in plateau_schedulers:
        if "loss" not in means:
            raise UserError("ReduceLROnPlateau follows the loss, and no step has returned one.")
        scheduler.step(means["loss"])
    _seed_epoch_event("epoch:after", loader, progress, device)
    hooks.fire("epoch:after", metrics=means)
    progress.epoch += 1
    progress.step_in_epoch = 0
    progress.meters.start_epoch()
    # A job may save a checkpoint. A script that resumes from it starts outside this loop, so the
    # checkpoint must hold the generators as the caller would find them after the loop.
    restore_callers_generators(device)
    hooks.run_jobs(progress)
    return means


def _seed_epoch_event(
    event: str, loader: Iterable[Any], progress: Progress, device: torch.device
) -> None:
    """Seed the generators for the hooks of an epoch event, if the loader has a seed."""
    if hasattr(loader, "seed"):
        seed_generators(derive_seed(loader.seed, event, progress.epoch), device)
