"""A group's learning rate is its scheduled rate times a multiplier that is saved with it."""

from typing import Any

from torch.optim import Optimizer

from trainlib.errors import UserError


def base_rate(groups: list[dict[str, Any]], key: str = "lr") -> float:
    """The rate of a group that has no `lr_mult` of its own: what the config calls `lr`."""
    group = min(groups, key=lambda g: (g.get("lr_mult", 1) != 1, g.get("lr_mult", 1) == 0))
    return float(group.get(key, group["lr"])) / (group.get("lr_mult") or 1)


def read_rates(optimizer: Any) -> dict[str, float]:
    """ "lr", and with several groups "lr/<name>" for each."""
    groups = getattr(optimizer, "param_groups", None)
    if not groups or groups[0].get("lr") is None:
        return {}
    if len(groups) == 1:
        return {"lr": float(groups[0]["lr"]) / (groups[0].get("lr_mult") or 1)}
    each = {f"lr/{g.get('name', index)}": float(g["lr"]) for index, g in enumerate(groups)}
    return {"lr": base_rate(groups), **each}


def set_multiplier(optimizer: Optimizer, multiplier: float) -> None:
    for group in optimizer.param_groups:
        group["lr_multiplier"] = multiplier
        group["lr"] = group.setdefault("scheduled_lr", group["lr"]) * multiplier


def scale_lr(optimizer: Optimizer, factor: float) -> None:
    """Multiply all rates from now on. It survives `build_scheduler`'s steps, and a resume."""
    for group in optimizer.param_groups:
        group.setdefault("scheduled_lr", group["lr"])
        group["lr_multiplier"] = group.get("lr_multiplier", 1.0) * factor
        group["lr"] = group["scheduled_lr"] * group["lr_multiplier"]


def set_lr(optimizer: Optimizer, lr: float) -> None:
    """Make `lr` the rate now. Groups keep their ratios, and the schedule goes on from there."""
    scheduled = base_rate(optimizer.param_groups, "scheduled_lr")
    if not scheduled:
        raise UserError("set_lr scales the scheduled rate, which is 0 at this step.")
    set_multiplier(optimizer, lr / scheduled)
