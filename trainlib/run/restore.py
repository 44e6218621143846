"""Load a run's objects from its checkpoint, under settings that may have changed since."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from trainlib.checkpoint.state import load_verified
from trainlib.checkpoint.store import stored_names
from trainlib.errors import UserError
from trainlib.schedule import Schedule

log = logging.getLogger("trainlib")


class Switches:
    """What hooks have frozen or thawed since the model was built. No state_dict holds that."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built = self._read()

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
        return {key: on for key, on in self._read().items() if self._as_built.get(key) != on}

    def load_state_dict(self, state: dict[tuple[str, str], bool]) -> None:
        parts = self._parts()
        for (flag, name), on in state.items():
            if name in parts[flag]:
                setattr(parts[flag][name], flag, on)


def restore(
    checkpoint: Path, objects: Mapping[str, Any], changes: Collection[str], accelerator: Accelerator
) -> dict[str, Any]:
    """Returns the checkpoint's extra. What the changed settings make meaningless starts afresh."""
    afresh = objects.keys() - set(stored_names(checkpoint))
    other_moments = {"optimizer.type", "optimizer.amsgrad", "optimizer.centered"}
    if isinstance(objects.get("optimizer"), torch.optim.RMSprop):
        other_moments.add("optimizer.momentum")
    if other_moments & set(changes):
        afresh.add("optimizer")
    if {"eval.metric", "eval.goal", "eval.split"} & set(changes):
        afresh.add("best")
    kept = {name: thing for name, thing in objects.items() if name not in afresh}
    try:
        extra = load_verified(
            checkpoint, kept, accelerator, keep_settings=["optimizer"] if changes else []
        )
    except UserError as error:
        raise UserError(f"{error}\nTo start anew, add --resume never.") from None
    for name in sorted(afresh):
        log.warning(f"'{name}' starts afresh.")
        getattr(objects.get(name), "reset", lambda: None)()

    progress = objects["progress"]
    if isinstance(scheduler := objects.get("scheduler"), Schedule):
        scheduler.jump(progress.schedule_step)
        if "best" in afresh:
            scheduler.forget()
    if changes and not objects["best"].out_of_patience:
        progress.stopped = False
    return {key: value for key, value in extra.items() if key != "trainlib"}
