"""Read and change an optimizer's learning rates, with or without a schedule.

A parameter group has these keys, which checkpoints store:

- "lr_mult": its rate relative to the config's `lr`, from `paramwise_options`.
- "initial_lr": its base rate, before any schedule.
- "unscaled_lr": its scheduled rate, which is the base rate times the schedule's factor.
- "lr_multiplier": the product of the changes by `set_lr`, `scale_lr`, a plateau or a write to "lr".
- "lr": the rate in use, which is the scheduled rate times the multiplier.
"""

from collections.abc import Mapping
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch.optim import Optimizer

from trainlib.distributed.unwrapping import optimizers_in
from trainlib.errors import UserError
from trainlib.optim.combined import as_one_optimizer
from trainlib.optim.groups import ParamGroup


def scale_lr(optimizer: Optimizer, factor: float) -> None:
    """Multiply all learning rates from now on. It outlasts `build_scheduler`'s steps and a resume.

    Args:
        optimizer: A torch optimizer, or a list or a mapping of them.
        factor: The number to multiply them by.
    """
    optimizer = as_one_optimizer(optimizer)
    _sync_multipliers(optimizer)
    for group in _groups_with_rates(optimizer):
        group["lr_multiplier"] *= factor
        group["lr"] = group["unscaled_lr"] * group["lr_multiplier"]


def set_lr(optimizer: Optimizer, lr: float) -> None:
    """Set the learning rate now. All groups keep their ratios, and a schedule continues from it.

    Args:
        optimizer: A torch optimizer, or a list or a mapping of them.
        lr: The new rate of the groups that have no `lr_mult`, in the first optimizer of several.
    """
    optimizer = as_one_optimizer(optimizer)
    _sync_multipliers(optimizer)
    scheduled = base_rate(optimizer, "unscaled_lr")
    if not scheduled:
        raise UserError("set_lr scales the scheduled rate, which is 0 at this step.")
    current = base_rate(optimizer)
    if current:
        scale_lr(optimizer, lr / current)
    else:  # No factor leads away from 0.
        set_multiplier(optimizer, lr / scheduled)


def _sync_multipliers(optimizer: Optimizer) -> None:
    """Make "lr" equal "unscaled_lr" times "lr_multiplier" in each group, without changing "lr".

    A direct write to "lr" goes into the multiplier. Without a schedule of trainlib's, the keys are
    created here, and the first "lr" above 0 becomes the "unscaled_lr".
    """
    base_rate(optimizer)  # This raises if the optimizer has no learning rate.
    for group in _groups_with_rates(optimizer):
        if group["lr"] and not group.get("unscaled_lr"):
            group.update(unscaled_lr=float(group["lr"]), lr_multiplier=1.0)
        group.setdefault("unscaled_lr", 0.0)
        group["lr_multiplier"] = multiplier_of(group)


def set_multiplier(optimizer: Optimizer, multiplier: float) -> None:
    """Give all groups the same multiplier, and the rate that follows from it."""
    for group in _groups_with_rates(optimizer):
        group["lr_multiplier"] = multiplier
        group.setdefault("unscaled_lr", group["lr"])
        group["lr"] = group["unscaled_lr"] * multiplier


def multiplier_of(group: ParamGroup) -> float:
    """Return the multiplier on a group's scheduled rate, including any direct write to its "lr"."""
    scheduled = group.get("unscaled_lr")
    multiplier = float(group.get("lr_multiplier", 1.0))
    if scheduled and group["lr"] != scheduled * multiplier:  # Someone has written to "lr".
        return float(group["lr"] / scheduled)
    return multiplier


def set_scheduled_rate(group: ParamGroup, scheduled: float) -> None:
    """Set a group's scheduled rate, and keep its multiplier."""
    # While the scheduled rate stays the same, a directly written "lr" stays too, to its last bit.
    if scheduled != group.get("unscaled_lr"):
        multiplier = multiplier_of(group)
        group.update(unscaled_lr=scheduled, lr_multiplier=multiplier, lr=scheduled * multiplier)


def base_rate(optimizer: Optimizer, key: str = "lr") -> float:
    """Return the optimizer's rate as one number: that of a group with an `lr_mult` of 1.

    By default this is the rate in use. With `key="initial_lr"` it is the rate before any schedule,
    which the config calls `lr`. Of several optimizers, the first that has a learning rate counts.
    """
    for member in optimizers_in(optimizer).values():
        groups = _groups_with_rates(member)
        if groups:
            return _rate_without_lr_mult(groups, key)
    raise UserError(
        "This optimizer has no learning rate to schedule or set. Give it an lr, or use "
        "scheduler.type constant with no warmup."
    )


def _groups_with_rates(optimizer: Optimizer) -> list[ParamGroup]:
    return [group for group in optimizer.param_groups if group.get("lr") is not None]


def _rate_without_lr_mult(groups: list[ParamGroup], key: str) -> float:
    """Return one group's rate under `key`, or else its "lr", divided by its `lr_mult`."""

    def preference(group: ParamGroup) -> tuple[bool, bool]:
        """Sort a group first if its `lr_mult` is 1, which divides exactly, and last if it is 0."""
        lr_mult = group.get("lr_mult", 1)
        return lr_mult != 1, lr_mult == 0

    group = min(groups, key=preference)
    rate = group[key if key in group else "lr"]
    return float(rate) / (group.get("lr_mult") or 1)


def read_rates(optimizer: Any) -> dict[str, float]:
    """Return the rates to log: "lr", and "lr/<name>" for each of several groups or optimizers.

    It takes an optimizer, or a list or a mapping of them. Anything without a rate gives {}.
    """
    # This runs at every step. So it avoids calls, and `isinstance` with the slow `Mapping`.
    if isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    if isinstance(optimizer, (list, tuple)):
        return _read_rates_of_several(dict(enumerate(optimizer)))
    if hasattr(optimizer, "items"):
        return _read_rates_of_several(optimizer)
    groups = getattr(optimizer, "param_groups", None)
    if not groups or groups[0].get("lr") is None:
        return {}
    if len(groups) == 1:
        return {"lr": float(groups[0]["lr"]) / (groups[0].get("lr_mult") or 1)}
    rates = {"lr": _rate_without_lr_mult(groups, "lr")}
    for index, group in enumerate(groups):
        rates[f"lr/{group.get('name', index)}"] = float(group["lr"])
    return rates


def _read_rates_of_several(optimizers: Mapping[Any, Optimizer]) -> dict[str, float]:
    """Return the rates as "lr/<optimizer>" and "lr/<optimizer>/<group>". "lr" is the first one."""
    rates: dict[str, float] = {}
    for name, optimizer in optimizers.items():
        for key, rate in read_rates(optimizer).items():
            rates.setdefault("lr", rate)
            rates[f"lr/{name}{key.removeprefix('lr')}"] = rate
    return rates
