"""A class of `torch.optim.lr_scheduler` as a curve."""

import copy
import math
import re
import warnings
from contextlib import nullcontext
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR

from trainlib.arguments import check_options, parameters
from trainlib.distributed.unwrapping import optimizers_in
from trainlib.errors import UserError
from trainlib.optim.curves import SHARED_OPTIONS, Timeline


class TorchCurve:
    """The curve of a torch scheduler class, found by running it on a dummy optimizer.

    So the real groups keep their ratios and multiplier, and a resume can change the settings.
    """

    def __init__(
        self,
        cls: type[LRScheduler],
        timeline: Timeline,
        optimizer: Optimizer,
        options: dict[str, Any],
    ) -> None:
        self._cls = cls
        self._timeline = timeline
        self._optimizer = optimizer

        options = {name: _resolve_intervals(value, timeline) for name, value in options.items()}
        accepted, _ = parameters(cls)
        for name in accepted.keys() & {"T_max", "total_steps"}:
            options.setdefault(name, timeline.length)
        if issubclass(cls, OneCycleLR):
            options.setdefault("max_lr", timeline.base_lr)
        self._options = check_options(
            cls, options, "scheduler", supplied=["optimizer"], also=SHARED_OPTIONS
        )

        # The schedulers that cycle the momentum look for it among the optimizer's defaults.
        first, *_ = optimizers_in(optimizer).values()
        self._momentum = {k: v for k, v in first.defaults.items() if k in ("momentum", "betas")}
        self._restart()

    def _restart(self) -> None:
        """Build a new scheduler on a new dummy optimizer, at time 0."""
        self._dummy = Optimizer([torch.zeros(())], {"lr": self._timeline.base_lr, **self._momentum})
        try:
            self._scheduler = self._cls(self._dummy, **self._options)
        except ValueError as error:
            raise UserError(f"scheduler: {error}") from None
        self._time = 0

    def __call__(self, t: int) -> float:
        """Step the scheduler to time t and return its factor on the base rate.

        If the scheduler cycles the momentum, this also sets the real optimizer's momentum.
        """
        t = min(t, self._timeline.length - 1)  # OneCycleLR refuses to step past the end.
        if t < self._time:
            self._restart()
        for time in range(self._time, t):
            # At its first step, torch warns that the dummy optimizer has not stepped.
            with warnings.catch_warnings(action="ignore") if time == 0 else nullcontext():
                self._scheduler.step()
        self._time = t

        dummy = self._dummy.param_groups[0]
        if getattr(self._scheduler, "cycle_momentum", False):
            momentum = dummy["betas"][0] if "betas" in dummy else dummy["momentum"]
            for group in self._optimizer.param_groups:  # As in torch, Adam's momentum is beta1.
                if "betas" in group:
                    group["betas"] = (momentum, *group["betas"][1:])
                elif "momentum" in group:
                    group["momentum"] = momentum
        return float(dummy["lr"] / self._timeline.base_lr)

    def peek(self, t: int) -> float:
        """Return the rate at time t from the class's closed formula, without stepping there.

        It is for `collapses`, which needs only ratios, so it is not divided by the base rate. A
        class without a formula gives 1 at all times, and so never counts as collapsing.
        """
        # A subclass may take another course than its parent's formula, so that one does not count.
        formula = vars(self._cls).get("_get_closed_form_lr")
        if formula is None:
            return 1.0
        scheduler = copy.copy(self._scheduler)
        scheduler.last_epoch = t
        return float(formula(scheduler)[0])


def _resolve_intervals(option: object, timeline: Timeline) -> object:
    """Convert a length such as "3ep" or "10%" to whole units of time, also within a list."""
    if isinstance(option, list):
        return [_resolve_intervals(item, timeline) for item in option]
    if isinstance(option, str) and re.fullmatch(r"\d.*(ep|%)", option):
        return math.ceil(timeline.to_units(option))
    return option
