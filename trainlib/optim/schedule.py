"""Learning rate schedules. A group's rate is its base rate * the schedule's factor * a multiplier.

The factor comes from curves.py, and rates.py explains the multiplier.
"""

import logging
import math
from dataclasses import dataclass
from typing import Any, Literal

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
    SHARED_OPTIONS,
    Curve,
    Timeline,
    collapses,
    constant,
    warmup_curve,
)
from trainlib.optim.rates import (
    base_rate,
    multiplier_of,
    scale_lr,
    set_multiplier,
    set_scheduled_rate,
)
from trainlib.optim.torch_curve import TorchCurve
from trainlib.updates import call_after_each_step

log = logging.getLogger("trainlib")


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
    optimizer = as_one_optimizer(optimizer)
    type = str(type)
    warmup = convert(warmup or 0, Interval, "scheduler.warmup")
    warmup_steps = math.ceil(to_steps(warmup, total_steps, steps_per_epoch))
    # A schedule that changes nothing also takes an optimizer that has no learning rate.
    is_constant = type.lower() == "constant" and not warmup_steps
    base_lr = 1.0 if is_constant else base_rate(optimizer, "initial_lr")

    timeline = Timeline(base_lr, total_steps, steps_per_epoch, by_epoch)
    warm_up = warmup_curve(warmup_steps, warmup_type, warmup_factor)
    options = {name: value for name, value in options.items() if value is not None}
    plateau = None
    if type.lower() in ("plateau", "reducelronplateau"):
        plateau = Plateau(**check_options(Plateau, options, "scheduler", also=SHARED_OPTIONS))
        if not 0 < plateau.factor < 1:
            raise UserError("scheduler.factor must lie between 0 and 1.")
        curve = constant(timeline)
    else:
        curve = _build_curve(type, timeline, optimizer, options)
    return Schedule(
        optimizer,
        lambda step: curve(step // timeline.steps_per_unit) * warm_up(step),
        plateau,
        collapses=collapses(curve, timeline.length),
    )


def _build_curve(
    type: str, timeline: Timeline, optimizer: Optimizer, options: dict[str, Any]
) -> Curve:
    """Return trainlib's curve of that name, or else that of the torch scheduler of that name."""
    build = CURVES.get(type.lower())
    if build is None:
        cls = find_class(
            type, lr_scheduler, lr_scheduler.LRScheduler, "scheduler.type", *CURVES, "plateau"
        )
        return TorchCurve(cls, timeline, optimizer, options)
    options = check_options(build, options, "scheduler", supplied=["timeline"], also=SHARED_OPTIONS)
    if options.get("gamma", 0) < 0:
        raise UserError("scheduler.gamma must not be negative.")
    return build(timeline, **options)


@dataclass
class Plateau:
    """Scale the lr by `factor` once more than `patience` validations in a row do not improve."""

    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4  # An improvement must be this share of the best value.
    min_lr: float = 0.0


class Schedule:
    """The schedule that `build_scheduler` returns. Call `step` after each optimizer step.

    Args:
        optimizer: The optimizer whose rates it sets.
        factor: Maps the number of completed steps to the factor on the base rates.
        plateau: The settings for `observe`, if this is a plateau schedule.
        collapses: Whether the factor falls to almost 0 early, so that the first `step` must raise.
    """

    def __init__(
        self, optimizer: Optimizer, factor: Curve, plateau: Plateau | None, *, collapses: bool
    ) -> None:
        self.optimizer = optimizer
        self.factor = factor
        self.plateau = plateau
        self.collapses = collapses
        # Each optimizer with the base rates of its groups. They are not saved: on resume they
        # come from the settings, which may have changed.
        self._base_rates: list[tuple[Optimizer, list[float | None]]] = [
            (member, []) for member in optimizers_in(optimizer).values()
        ]
        self._best: float | None = None  # The best result, negated if the goal is "max".
        self._bad_validations = 0  # Since the best result, or since the rate last fell.
        self._gradient_state = GradientState()
        self._has_hooks = False
        self._optimizer_has_stepped = False  # Since the last `step`. The hooks set it.
        self._move_to(0)

    def step(self) -> None:
        """Advance by one step. Under `accelerator.accumulate`, only an update counts as a step."""
        if self.collapses and self._step == 0:  # A run that is under way may always resume.
            raise UserError(
                "The learning rate would fall below a millionth of its peak in the first half of "
                "the run, so the rest would learn nothing. A schedule counts steps. To count "
                "epochs, set scheduler.by_epoch to true and write lengths like 3ep. If you have "
                "done so, let the rate fall more slowly, or make the run shorter."
            )
        if getattr(self._gradient_state, "sync_gradients", True):
            self._optimizer_has_stepped = False
            self._move_to(self._step + 1)
        else:
            self._check_optimizer_has_not_stepped()

    def _check_optimizer_has_not_stepped(self) -> None:
        """Raise if the optimizer has stepped on a batch whose gradient was to be accumulated.

        Only Accelerate's wrapper skips `optimizer.step()` on such a batch. Step hooks notice if it
        was not skipped. They are installed here, so that a loop without accumulation has none.
        """
        if self._optimizer_has_stepped:
            raise UserError(
                "The optimizer has stepped on a batch that was to be accumulated. Under "
                "accelerator.accumulate, pass it through accelerator.prepare."
            )
        if not self._has_hooks:
            self._has_hooks = True
            for optimizer, _ in self._base_rates:
                call_after_each_step(optimizer, self._record_optimizer_step)

    def _record_optimizer_step(self, *_: object) -> None:
        self._optimizer_has_stepped = True

    def jump(self, step: int) -> None:
        """Set the rates for the step that follows `step` completed ones."""
        self._move_to(step, adopt_new_groups=False)

    def _move_to(self, step: int, *, adopt_new_groups: bool = True) -> None:
        """Set the rate of each scheduled group to its base rate times the factor at `step`.

        A group from `add_param_group` joins the schedule at the next `step()`, with its lr as its
        base rate. A resume passes `adopt_new_groups=False`, so that a group joins no earlier than
        in an uninterrupted run. Then only those join that had done so before the save, which their
        "initial_lr" shows.
        """
        self._step = step
        factor = self.factor(step)
        for optimizer, base_rates in self._base_rates:
            for index, group in enumerate(optimizer.param_groups):
                if index == len(base_rates):  # This group is new to the schedule.
                    if not adopt_new_groups and "initial_lr" not in group:
                        break
                    lr = None if group.get("lr") is None else float(group["lr"])
                    base_rates.append(group.setdefault("initial_lr", lr))
                base_lr = base_rates[index]
                if base_lr:  # A rate of 0 is left to whoever raises it.
                    set_scheduled_rate(group, base_lr * factor)

    def get_last_lr(self) -> list[float | None]:
        """Return each group's current learning rate."""
        return [group.get("lr") for group in self.optimizer.param_groups]

    def observe(self, value: float, *, goal: Literal["min", "max"] = "min") -> None:
        """Give a plateau schedule a validation result, and lower the rate if the results stall.

        Call it on all processes, which act on the mean of their values. Other schedules ignore it.
        """
        plateau = self.plateau
        if plateau is None:
            return
        values = gather(float(value))
        cost = sum(values) / len(values)
        if goal != "min":
            cost = -cost
        is_better = self._best is None or cost < self._best - plateau.threshold * abs(self._best)
        if is_better and math.isfinite(cost):
            self._best = cost
            self._bad_validations = 0
        else:
            self._bad_validations += 1
        if self._bad_validations > plateau.patience:
            self._bad_validations = 0
            lr = base_rate(self.optimizer)
            if lr > plateau.min_lr * (1 + 1e-9):  # Rounding may leave it just above min_lr.
                factor = max(plateau.factor, plateau.min_lr / lr)
                scale_lr(self.optimizer, factor)
                log.info(f"The metric is on a plateau: lr falls to {lr * factor:.3g}.")

    def forget(self) -> None:
        """Drop the validation results seen so far, for when the metric changes."""
        self._best = None
        self._bad_validations = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "multiplier": multiplier_of(self.optimizer.param_groups[0]),
            "best": self._best,
            "stale": self._bad_validations,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a saved state, and set the rates for its step."""
        self._best = state["best"]
        self._bad_validations = state["stale"]
        # A restored optimizer has its own multipliers, which may differ by group. A new one has 1.
        if multiplier_of(self.optimizer.param_groups[0]) == 1 and state["multiplier"] != 1:
            set_multiplier(self.optimizer, state["multiplier"])
        self.jump(state["step"])
