"""A group's learning rate is its base, times the schedule, times a multiplier that is saved."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import GradientState
from torch.optim import Optimizer, lr_scheduler

from trainlib.arguments import check_options, convert, find_class
from trainlib.distributed.collectives import gather
from trainlib.distributed.unwrapping import optimizers_in
from trainlib.errors import UserError
from trainlib.intervals import Interval, to_steps
from trainlib.optim.combined import as_one_optimizer
from trainlib.optim.curves import (
    CURVES,
    Curve,
    Frame,
    TorchCurve,
    collapses,
    constant,
    warmup_curve,
)
from trainlib.updates import update_counts

log = logging.getLogger("trainlib")

_SHARED_OPTIONS = ("type", "by_epoch", "warmup", "warmup_type", "warmup_factor")


def build_scheduler(
    optimizer: Optimizer,
    *,
    type: str,
    total_steps: int | None,
    steps_per_epoch: int | None = None,
    by_epoch: bool = False,
    warmup: Interval = 0,
    warmup_type: str = "linear",
    warmup_factor: float = 0.1,
    **options: Any,
) -> "Schedule":
    """Build a schedule that scales the learning rates of all groups by one factor.

    It needs no `accelerator.prepare`, and counts updates under `accelerator.accumulate`. The
    formulas are in docs/optimization.md. If the rate would fall below a millionth of its peak in
    the first half of the run and stay there, the first `step()` raises `UserError`.

    Args:
        optimizer: A torch optimizer, or a list or a dict of them.
        type: constant, step, exp, poly, inv, linear, cosine, wsd, plateau, or the name of a class
            in `torch.optim.lr_scheduler`.
        total_steps: The run's length, such as `progress.total_steps`. None is an error.
        steps_per_epoch: Needed for `by_epoch`, and for lengths such as "2ep".
        by_epoch: Move along the curve once an epoch. The warm-up still moves at every step.
        warmup: The length of the warm-up, as steps (500), epochs ("2ep") or a share ("10%").
        warmup_type: "linear" or "exp" rises to the curve, and "constant" jumps to it at the end.
        warmup_factor: The share of the scheduled rate at which the warm-up starts.
        **options: The type's own options, such as `min_lr` or `gamma`.

    Returns:
        A schedule with a `state_dict`. Pass it to `train_one_epoch`, or call its `step()` after
        each step. Show a plateau schedule each validation with `observe(value, goal="min")`.
    """
    by_epoch = convert(by_epoch, bool, "scheduler.by_epoch")
    if not total_steps or total_steps < 1 or (by_epoch and not steps_per_epoch):
        raise UserError("A schedule needs total_steps, and with by_epoch also steps_per_epoch.")
    if isinstance(optimizer, list | tuple | dict):
        optimizer = as_one_optimizer(optimizer)
    warmup = convert(warmup or 0, Interval, "scheduler.warmup")
    warmup_steps = math.ceil(to_steps(warmup, total_steps, steps_per_epoch))
    is_constant = str(type).lower() == "constant" and not warmup_steps  # It needs no lr.
    lr = 1.0 if is_constant else base_rate(optimizer, "initial_lr")

    frame = Frame(lr, total_steps, steps_per_epoch, by_epoch)
    ramp = warmup_curve(warmup_steps, warmup_type, warmup_factor)
    curve, plateau = _build_curve(str(type), frame, optimizer, options)
    return Schedule(
        optimizer,
        lambda step: curve(step // frame.tick) * ramp(step),
        plateau,
        collapses=collapses(curve, frame.length),
    )


def _build_curve(
    type: str, frame: Frame, optimizer: Optimizer, options: dict[str, Any]
) -> tuple[Curve, "Plateau | None"]:
    options = {name: value for name, value in options.items() if value is not None}
    check = partial(check_options, section="scheduler", also=_SHARED_OPTIONS)
    if type.lower() in ("plateau", "reducelronplateau"):
        plateau = Plateau(**check(Plateau, options))
        if not 0 < plateau.factor < 1:
            raise UserError("scheduler.factor must lie between 0 and 1.")
        return constant(frame), plateau
    if build := CURVES.get(type.lower()):
        options = check(build, options, supplied=["frame"])
        if options.get("gamma", 0) < 0:
            raise UserError("scheduler.gamma must not be negative.")
        return build(frame, **options), None
    base = lr_scheduler.LRScheduler
    cls = find_class(type, lr_scheduler, base, "scheduler.type", *CURVES, "plateau")
    return TorchCurve(cls, frame, optimizer, options, _SHARED_OPTIONS), None


@dataclass
class Plateau:
    """Scale the lr by `factor` once more than `patience` validations in a row bring no gain."""

    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4  # A gain must be this share of the best value.
    min_lr: float = 0.0


class Schedule:
    """What `build_scheduler` returns. Call `step` after each optimizer step."""

    def __init__(
        self, optimizer: Optimizer, factor: Curve, plateau: Plateau | None, *, collapses: bool
    ) -> None:
        self.optimizer, self.factor, self.plateau = optimizer, factor, plateau
        self.collapses = collapses
        # Not saved: on resume the base rates come from the settings, which may have changed.
        self._bases = [(member, list[Any]()) for member in optimizers_in(optimizer).values()]
        self._best: float | None = None
        self._stale, self._step = 0, 0
        self._accumulation = GradientState()
        self._updates: int | None = None  # They are counted once a batch has been accumulated.
        self._move_to(0, takes_new_groups=True)

    def jump(self, step: int) -> None:
        """Set the rates for the step that follows `step` completed ones."""
        self._move_to(step, takes_new_groups=False)

    def step(self) -> None:
        """Under `accelerator.accumulate`, it counts only the batches that end in an update."""
        if self.collapses and self._step == 0:  # A run that is under way may always resume.
            raise UserError(
                "The learning rate would fall below a millionth of its peak in the first half of "
                "the run, so the rest would learn nothing. A schedule counts steps. To count "
                "epochs, set scheduler.by_epoch to true and write lengths like 3ep. If you have "
                "done so, let the rate fall more slowly, or make the run shorter."
            )
        is_update = getattr(self._accumulation, "sync_gradients", True)
        if not is_update or self._updates is not None:
            before, self._updates = self._updates, self._count_updates()
            if not is_update and before not in (None, self._updates):
                raise UserError(
                    "The optimizer has stepped on a batch that was to be accumulated. Under "
                    "accelerator.accumulate, pass it through accelerator.prepare."
                )
        if is_update:
            self._move_to(self._step + 1, takes_new_groups=True)

    def _count_updates(self) -> int:
        return sum(update_counts()[id(optimizer)] for optimizer, _ in self._bases)

    def _move_to(self, step: int, *, takes_new_groups: bool) -> None:
        """A group that was added keeps its own lr until a step has ended, also across a resume."""
        self._step, factor = step, self.factor(step)
        for optimizer, bases in self._bases:
            for index, group in enumerate(optimizer.param_groups):
                if index == len(bases) and (takes_new_groups or "initial_lr" in group):
                    lr = None if group.get("lr") is None else float(group["lr"])
                    bases.append(group.setdefault("initial_lr", lr))
                if index < len(bases) and bases[index]:  # A rate of 0 is left to whoever raises it.
                    _schedule(group, bases[index] * factor)

    def get_last_lr(self) -> list[Any]:
        return [group.get("lr") for group in self.optimizer.param_groups]

    def observe(self, value: float, *, goal: Literal["min", "max"] = "min") -> None:
        """Show the plateau schedule a result, on all processes. They act on their mean of it."""
        if (plateau := self.plateau) is None:
            return
        values = gather(float(value))
        cost = sum(values) / len(values) * (1 if goal == "min" else -1)
        gained = self._best is None or cost < self._best - plateau.threshold * abs(self._best)
        if gained and math.isfinite(cost):
            self._best, self._stale = cost, 0
        else:
            self._stale += 1
        if self._stale > plateau.patience:
            self._stale, lr = 0, base_rate(self.optimizer)
            if lr > plateau.min_lr * (1 + 1e-9):
                scale_lr(self.optimizer, factor := max(plateau.factor, plateau.min_lr / lr))
                log.info(f"The metric is on a plateau: lr falls to {lr * factor:.3g}.")

    def forget(self) -> None:
        """Drop the results seen so far, for when the metric changes."""
        self._best, self._stale = None, 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "multiplier": multiplier_of(self.optimizer.param_groups[0]),
            "best": self._best,
            "stale": self._stale,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._stale = state["best"], state["stale"]
        if self.state_dict()["multiplier"] == 1 != state["multiplier"]:  # A new optimizer.
            set_multiplier(self.optimizer, state["multiplier"])
        self.jump(state["step"])


def multiplier_of(group: dict[str, Any]) -> float:
    """What a group's scheduled rate is multiplied by. A write to its "lr" is part of that."""
    scheduled, multiplier = group.get("unscaled_lr"), float(group.get("lr_multiplier", 1.0))
    is_written = scheduled and group["lr"] != scheduled * multiplier
    return float(group["lr"] / scheduled) if is_written else multiplier


def _schedule(group: dict[str, Any], rate: float) -> None:
    if rate != group.get("unscaled_lr"):  # Otherwise a written rate stays, to its last bit.
        multiplier = multiplier_of(group)
        group.update(unscaled_lr=rate, lr_multiplier=multiplier, lr=rate * multiplier)


def _groups_with_rates(optimizer: Any) -> list[dict[str, Any]]:
    return [group for group in optimizer.param_groups if group.get("lr") is not None]


def base_rate(optimizer: Optimizer, key: str = "lr") -> float:
    """The rate of a group that has no `lr_mult` of its own: what the config calls `lr`."""
    members = [_groups_with_rates(member) for member in optimizers_in(optimizer).values()]
    if not any(members):
        raise UserError(
            "This optimizer has no learning rate to schedule or set. Give it an lr, or use "
            "scheduler.type constant with no warmup."
        )
    return _base_of(next(filter(None, members)), key)


def _base_of(groups: list[dict[str, Any]], key: str) -> float:
    group = min(groups, key=lambda g: (g.get("lr_mult", 1) != 1, g.get("lr_mult", 1) == 0))
    return float(group.get(key, group["lr"])) / (group.get("lr_mult") or 1)


def read_rates(optimizer: Any) -> dict[str, float]:
    """The rates to log: "lr", and for each of several groups or optimizers, "lr/<name>"."""
    if isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    if isinstance(optimizer, (list, tuple)):
        return _read_several(dict(enumerate(optimizer)))
    if hasattr(optimizer, "items"):
        return _read_several(optimizer)
    groups = getattr(optimizer, "param_groups", None)
    if not groups or groups[0].get("lr") is None:
        return {}
    if len(groups) == 1:
        return {"lr": float(groups[0]["lr"]) / (groups[0].get("lr_mult") or 1)}
    each = {f"lr/{g.get('name', index)}": float(g["lr"]) for index, g in enumerate(groups)}
    return {"lr": _base_of(groups, "lr"), **each}


def _read_several(optimizers: Mapping[Any, Any]) -> dict[str, float]:
    rates: dict[str, float] = {}
    for name, optimizer in optimizers.items():
        for key, rate in read_rates(optimizer).items():
            rates.setdefault("lr", rate)  # The first optimizer's.
            rates[f"lr/{name}{key.removeprefix('lr')}"] = rate
    return rates


def scale_lr(optimizer: Optimizer, factor: float) -> None:
    """Multiply all learning rates from now on. It outlasts `build_scheduler`'s steps and a resume.

    Args:
        optimizer: A torch optimizer, or a list or a mapping of them.
        factor: The number to multiply them by.
    """
    optimizer = as_one_optimizer(optimizer)
    _note_scheduled_rates(optimizer)
    for group in _groups_with_rates(optimizer):
        group["lr_multiplier"] *= factor
        group["lr"] = group["unscaled_lr"] * group["lr_multiplier"]


def set_lr(optimizer: Optimizer, lr: float) -> None:
    """Set the learning rate now. All groups keep their ratios, and a schedule goes on from there.

    Args:
        optimizer: A torch optimizer, or a list or a mapping of them.
        lr: The new rate of the groups that have no `lr_mult`, in the first optimizer of several.
    """
    optimizer = as_one_optimizer(optimizer)
    _note_scheduled_rates(optimizer)
    scheduled = base_rate(optimizer, "unscaled_lr")
    if not scheduled:
        raise UserError("set_lr scales the scheduled rate, which is 0 at this step.")
    rate = base_rate(optimizer)
    if rate:
        scale_lr(optimizer, lr / rate)
    else:
        set_multiplier(optimizer, lr / scheduled)


def _note_scheduled_rates(optimizer: Optimizer) -> None:
    """With no schedule of ours, a group's rate as it is first seen stands for the scheduled one."""
    base_rate(optimizer)  # It refuses an optimizer that has none.
    for group in _groups_with_rates(optimizer):
        if group["lr"] and not group.get("unscaled_lr"):
            group.update(unscaled_lr=float(group["lr"]), lr_multiplier=1.0)
        group.setdefault("unscaled_lr", 0.0)
        group["lr_multiplier"] = multiplier_of(group)


def set_multiplier(optimizer: Optimizer, multiplier: float) -> None:
    for group in _groups_with_rates(optimizer):
        group["lr_multiplier"] = multiplier
        group["lr"] = group.setdefault("unscaled_lr", group["lr"]) * multiplier
