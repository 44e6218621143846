"""Load a run's objects from its checkpoint, under settings that may have changed since."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch.optim import Optimizer

from trainlib.checkpoint.optimizers import Rebuilt, group_settings, with_members
from trainlib.checkpoint.state import load_verified
from trainlib.checkpoint.store import read_state, stored_names
from trainlib.errors import UserError
from trainlib.optim.schedule import Schedule, multiplier_of, set_multiplier
from trainlib.run.changes import from_format_2
from trainlib.run.resume import stored_facts

log = logging.getLogger("trainlib")


def optimizers_as_built(objects: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each optimizer's class and settings before training or a checkpoint has changed them."""
    return {
        name: {"type": type(thing).__name__, "groups": group_settings(thing)}
        for name, thing in with_members(objects).items()
        if isinstance(thing, Optimizer)
    }


def _has_other_moments(
    name: str, optimizer: Optimizer, before: dict[str, Any] | None, changes: Collection[str]
) -> bool:
    """Whether the saved state is of no use to the optimizer as it is built now."""
    switches = ["amsgrad", "centered"]
    if isinstance(optimizer, torch.optim.RMSprop):
        switches.append("momentum")
    if before is None:  # An older checkpoint, where only the config can tell.
        keys = {f"optimizer.{key}" for key in ("type", *switches)}
        return name == "optimizer" and not keys.isdisjoint(changes)
    then, now = before["groups"][0], optimizer.param_groups[0]
    return before["type"] != type(optimizer).__name__ or any(
        then.get(key) != now.get(key) for key in switches
    )


def restore(
    checkpoint: Path,
    objects: Mapping[str, Any],
    changes: Collection[str],
    accelerator: Accelerator,
    *,
    forget_best: bool,
) -> dict[str, Any]:
    """Returns the checkpoint's extra. What the changed settings make meaningless starts afresh."""
    objects, stored = with_members(objects), stored_names(checkpoint)
    is_older = "changes" in objects and "changes" not in stored
    older_changes = objects.pop("changes") if is_older else None
    afresh = objects.keys() - set(stored)
    if forget_best:
        afresh.add("best")
    as_built, rebuilt = stored_facts(checkpoint).get("optimizers", {}), {}
    for name, thing in objects.items():
        if isinstance(thing, Optimizer):
            before = as_built.get(name)
            if _has_other_moments(name, thing, before, changes):
                if name not in afresh:  # What hooks or a plateau have made of the rate stays.
                    groups = read_state(checkpoint, name)["param_groups"]
                    set_multiplier(thing, multiplier_of(groups[0]))
                afresh.add(name)
            elif before or changes:
                rebuilt[name] = Rebuilt(before and before["groups"], may_regroup=bool(changes))
    kept = {name: thing for name, thing in objects.items() if name not in afresh}
    try:
        extra = load_verified(checkpoint, kept, accelerator, rebuilt=rebuilt)
    except UserError as error:
        raise UserError(f"{error}\nTo start anew, add --resume never.") from None
    if older_changes is not None:
        switches = read_state(checkpoint, "switches") if "switches" in stored else {}
        loader = read_state(checkpoint, "loader") if "loader" in stored else {}
        older_changes.load_state_dict(from_format_2(switches, loader.get("changes", {})))
    for name in sorted(afresh):
        log.warning(f"'{name}' starts afresh.")
        getattr(objects.get(name), "reset", lambda: None)()

    progress = objects["progress"]
    if isinstance(scheduler := objects.get("scheduler"), Schedule):
        schedules = [thing for thing in objects.values() if isinstance(thing, Schedule)]
        saved_step = scheduler.state_dict()["step"]
        for each in schedules:
            if each.state_dict()["step"] == saved_step:  # Others may keep a pace of their own.
                each.jump(progress.schedule_step)
            if "best" in afresh:
                each.forget()
    if changes and not objects["best"].out_of_patience:
        progress.stopped = False
    if forget_best and progress.done:  # The last jobs run again, so that there is a best.
        progress.jobs_done.clear()
    return {key: value for key, value in extra.items() if key != "trainlib"}
