"""Take a run's objects, and its folder, back to the checkpoint that it starts from."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch.optim import Optimizer

from trainlib.checkpoint.files import beside, fingerprint, to_json, write_file, writing
from trainlib.checkpoint.optimizers import Rebuilt, group_settings, with_members
from trainlib.checkpoint.state import load_verified
from trainlib.checkpoint.store import read_state, stored_names
from trainlib.checkpoint.weight_files import write_weights
from trainlib.config.run_config import CONFIG_NAMES, is_as_written
from trainlib.errors import UserError
from trainlib.optim.schedule import Schedule, multiplier_of, set_multiplier
from trainlib.recipe.changes import from_format_2
from trainlib.report.history import METRICS, lines_until
from trainlib.run.best import Best
from trainlib.run.folder import Aside, after_step, everything_of_a_run, final_results, scores
from trainlib.run.resume import Start, stored_facts
from trainlib.run.summary import read_summary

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
    if isinstance(scheduler := objects.get("scheduler"), Schedule) and (changes or afresh):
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


def rewind(start: Start, step: int, best: Best, config: Path | None, aside: Aside) -> None:
    """Move aside what is in the way. `config` is where the resolved config is about to go."""
    folder, history = start.folder, _history(start, step)
    if config is not None and not is_as_written(config):
        aside.copy(config)
    if start.checkpoint is None or not start.is_own:
        aside.copy(*_own_configs(folder))
        aside.move(*everything_of_a_run(folder))
    else:
        _rewind_own(start, step, history, aside)
    write_file(folder / METRICS, history)
    restore_best(folder / "best.safetensors", best, aside)


def _own_configs(folder: Path) -> list[Path]:
    return [folder / name for name in CONFIG_NAMES if is_as_written(folder / name)]


def _history(start: Start, step: int) -> bytes:
    if start.checkpoint is None:
        return b""
    source = start.folder if start.is_own else start.checkpoint.absolute().parent.parent
    if not (source / METRICS).exists() and not start.is_own:  # It may be named through a link.
        source = start.checkpoint.resolve().parent.parent
    facts = stored_facts(start.checkpoint)
    lines = lines_until(source, step, facts)
    if start.is_own and (lost := facts["rows"] - len(lines)) > 0:
        log.warning(f"{source / METRICS} has lost {lost} of its rows. The training needs none.")
    return b"".join(lines)


def _rewind_own(start: Start, step: int, history: bytes, aside: Aside) -> None:
    folder, summary = start.folder, read_summary(start.folder)
    was_finished, later = summary.get("status") == "finished", after_step(folder, step)
    if not summary:
        aside.move(folder / "summary.json")
    if was_finished or start.differences:
        aside.copy(folder / "summary.json", *_own_configs(folder))
    if was_finished:  # From here on, its results are no longer there.
        write_file(folder / "summary.json", to_json(summary | {"status": "running"}, 2))
    if (folder / METRICS).is_file() and (folder / METRICS).read_bytes() != history:
        aside.copy(folder / METRICS)
    if not start.mends:  # Otherwise the same weights come back, and their scores hold.
        aside.move(*scores(folder))
    aside.move(*later, *final_results(folder))


def restore_best(file: Path, best: Best, aside: Aside) -> None:
    """The file may be from after the checkpoint, damaged or missing."""
    if best.record is None:
        return aside.move(file)
    write_weights(restored := beside(file, "restored"), best.weights, best.facts)
    if file.is_file() and fingerprint(file) != fingerprint(restored):
        aside.move(file)
    with writing(file):
        restored.replace(file)
