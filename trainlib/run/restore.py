"""Load a run's objects from its checkpoint, under settings that may have changed since."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

from trainlib.checkpoint.optimizers import Rebuilt, group_settings, with_members
from trainlib.checkpoint.state import load_verified
from trainlib.checkpoint.store import read_state, stored_names
from trainlib.errors import UserError
from trainlib.optim.schedule import Schedule
from trainlib.run.resume import stored_facts

log = logging.getLogger("trainlib")

_LATER = "later "  # Marks a flag that was switched after the "run:before" hooks.


class Switches:
    """What hooks have frozen or thawed since the model was built. No state_dict holds that."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built = self._read()
        self._at_start: dict[tuple[str, str], bool] = {}
        self._loaded: dict[tuple[str, str], bool] = {}

    def _parts(self) -> dict[str, dict[str, Any]]:
        model = self._model
        return {
            "training": dict(model.named_modules()),
            "requires_grad": dict(model.named_parameters()),
        }

    def _read(self) -> dict[tuple[str, str], bool]:
        return {
            (flag, name): getattr(part, flag)
            for flag, parts in self._parts().items()
            for name, part in parts.items()
        }

    def state_dict(self) -> dict[tuple[str, str], bool]:
        now = self._read()
        state = {key: on for key, on in now.items() if self._as_built.get(key) != on}
        for (flag, name), on in now.items():
            if self._at_start.get((flag, name), on) != on:
                state[_LATER + flag, name] = on
        return state

    def load_state_dict(self, state: dict[tuple[str, str], bool]) -> None:
        self._loaded = state
        self._set(state)

    def settle(self) -> None:
        """Call it after the "run:before" hooks. They run at each launch, so on resume they would
        undo what later hooks have switched.
        """
        self._at_start = self._read()
        self._set({key: on for key, on in self._loaded.items() if key[0].startswith(_LATER)})

    def _set(self, state: dict[tuple[str, str], bool]) -> None:
        parts = self._parts()
        for (marked_flag, name), on in state.items():
            flag = marked_flag.removeprefix(_LATER)
            if name in parts[flag]:
                setattr(parts[flag][name], flag, on)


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


def _keep_multiplier(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """What `set_lr` or a plateau has made of the rate holds for another type of optimizer too."""
    for group in optimizer.param_groups:
        group["lr_multiplier"] = saved["param_groups"][0].get("lr_multiplier", 1.0)


def restore(
    checkpoint: Path,
    objects: Mapping[str, Any],
    changes: Collection[str],
    accelerator: Accelerator,
    *,
    forget_best: bool,
) -> dict[str, Any]:
    """Returns the checkpoint's extra. What the changed settings make meaningless starts afresh."""
    objects = with_members(objects)
    afresh = objects.keys() - set(stored_names(checkpoint))
    if forget_best:
        afresh.add("best")
    as_built, rebuilt = stored_facts(checkpoint).get("optimizers", {}), {}
    for name, thing in objects.items():
        if isinstance(thing, Optimizer):
            before = as_built.get(name)
            if _has_other_moments(name, thing, before, changes):
                if name not in afresh:
                    _keep_multiplier(thing, read_state(checkpoint, name))
                afresh.add(name)
            elif before or changes:
                rebuilt[name] = Rebuilt(before and before["groups"], may_regroup=bool(changes))
    kept = {name: thing for name, thing in objects.items() if name not in afresh}
    try:
        extra = load_verified(checkpoint, kept, accelerator, rebuilt=rebuilt)
    except UserError as error:
        raise UserError(f"{error}\nTo start anew, add --resume never.") from None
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
