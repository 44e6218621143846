"""Take a run's objects, and its folder, back to the checkpoint that it starts from."""

import filecmp
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch.optim import Optimizer, RMSprop

from trainlib.checkpoint.files import replacing, to_json, write_file
from trainlib.checkpoint.optimizers import Rebuilt, flatten_optimizers, group_settings
from trainlib.checkpoint.state import load_verified
from trainlib.checkpoint.store import read_state, stored_names
from trainlib.checkpoint.weight_files import ReadWeights, holds, read_safetensors, write_weights
from trainlib.config.run_config import CONFIG_NAMES, is_as_written
from trainlib.config.schema import Config
from trainlib.errors import UserError
from trainlib.optim.rates import multiplier_of, set_multiplier
from trainlib.optim.schedule import Schedule
from trainlib.recipe.changes import from_format_2
from trainlib.report.history import METRICS, copy_rows
from trainlib.run.backup import Backup
from trainlib.run.best import Best
from trainlib.run.identity import changes_the_validation
from trainlib.run.resume import Start, paths_to_replace, read_run_metadata
from trainlib.run.summary import Record, read_summary

log = logging.getLogger("trainlib")


def optimizers_as_built(objects: Mapping[str, Any]) -> dict[str, Record]:
    """Return each optimizer's class and settings, before training or a resume changes them."""
    return {
        name: {"type": type(each).__name__, "groups": group_settings(each)}
        for name, each in flatten_optimizers(objects).items()
        if isinstance(each, Optimizer)
    }


def restore_objects(
    cfg: Config, start: Start, objects: Mapping[str, Any], accelerator: Accelerator
) -> dict[str, Any]:
    """Load the objects from the start's checkpoint, and return the user's `extra`.

    An object starts over if the checkpoint lacks it, or if a changed setting makes its state
    meaningless.
    """
    checkpoint = start.checkpoint
    assert checkpoint
    objects = flatten_optimizers(objects)
    stored = stored_names(checkpoint)
    # Formats 1 and 2 kept what hooks had changed under other names. It is loaded last.
    changes_to_migrate = None if "changes" in stored else objects.pop("changes", None)

    not_loaded = objects.keys() - stored
    forgets_best = changes_the_validation(cfg, start.differences)
    if forgets_best:
        not_loaded.add("best")
    rebuilt = {}
    as_built = read_run_metadata(checkpoint).get("optimizers", {})
    for name, optimizer in objects.items():
        if not isinstance(optimizer, Optimizer) or name in not_loaded:
            continue
        before = as_built.get(name)
        if _needs_new_state(name, optimizer, before, start.differences):
            not_loaded.add(name)
            # What hooks or a plateau have made of the rate stays.
            saved_group = read_state(checkpoint, name)["param_groups"][0]
            set_multiplier(optimizer, multiplier_of(saved_group))
        elif before or start.differences:
            # The state is loaded, but a setting that was edited, such as the rate, must apply.
            original_groups = before and before["groups"]
            rebuilt[name] = Rebuilt(original_groups, may_regroup=bool(start.differences))

    to_load = {name: each for name, each in objects.items() if name not in not_loaded}
    try:
        extra: dict[str, Any] = load_verified(checkpoint, to_load, accelerator, rebuilt=rebuilt)
    except UserError as error:
        raise UserError(f"{error}\nTo start over, add --resume never.") from None
    if changes_to_migrate is not None:
        switches = read_state(checkpoint, "switches") if "switches" in stored else {}
        loader = read_state(checkpoint, "loader") if "loader" in stored else {}
        changes_to_migrate.load_state_dict(from_format_2(switches, loader.get("changes", {})))
    for name in sorted(not_loaded):
        log.warning(f"'{name}' starts afresh.")
        if hasattr(objects[name], "reset"):  # An EMA then starts from the loaded weights.
            objects[name].reset()

    progress = objects["progress"]
    if start.differences or not_loaded:
        _move_schedules(objects, forget_plateau="best" in not_loaded)
    if start.differences and not objects["best"].out_of_patience:
        progress.stopped = False  # A change such as more patience can undo an early stop.
    if forgets_best and progress.done:  # The last jobs run again, so that there is a best.
        progress.jobs_done.clear()
    del extra["trainlib"]
    return extra


def _needs_new_state(
    name: str, optimizer: Optimizer, before: Record | None, changed_settings: Collection[str]
) -> bool:
    """Return whether the saved state is of no use to the optimizer as it is built now.

    `before` is from `optimizers_as_built`, or None for a checkpoint that is too old to have it.
    """
    options_with_state = ["amsgrad", "centered"]
    if isinstance(optimizer, RMSprop):
        options_with_state.append("momentum")
    if before is None:  # Then only the config can tell, and only of the optimizer that it builds.
        keys = {f"optimizer.{key}" for key in ("type", *options_with_state)}
        return name == "optimizer" and not keys.isdisjoint(changed_settings)
    if before["type"] != type(optimizer).__name__:
        return True
    then = before["groups"][0]
    now = optimizer.param_groups[0]
    return any(then.get(key) != now.get(key) for key in options_with_state)


def _move_schedules(objects: Mapping[str, Any], *, forget_plateau: bool) -> None:
    """Move the schedules to the run's position, which another batch size may have shifted."""
    main = objects.get("scheduler")
    if not isinstance(main, Schedule):
        return
    saved_step = main.state_dict()["step"]
    for each in objects.values():
        if isinstance(each, Schedule):
            if each.state_dict()["step"] == saved_step:  # Others may keep a pace of their own.
                each.jump(objects["progress"].schedule_step)
            if forget_plateau:
                each.forget()


def rewind_folder(
    start: Start, step: int, best: Best, config_file: Path | None, backup: Backup
) -> None:
    """Make the folder as it was at this step, and back up whatever that replaces.

    `config_file` is where the resolved config is about to be written, if anywhere.
    """
    folder = start.folder
    with replacing(folder / METRICS) as history:
        _write_history(history, start, step)
        if config_file is not None and not is_as_written(config_file):
            backup.copy(config_file)
        if start.resumes_in_place:
            _back_up_records(start, history, backup)
        else:
            backup.copy(*_resolved_configs(folder))
        backup.move(*paths_to_replace(start))
    restore_best(folder / "best.safetensors", best, backup)


def _resolved_configs(folder: Path) -> list[Path]:
    """Return the config files in the folder that trainlib wrote, and nobody has edited."""
    return [folder / name for name in CONFIG_NAMES if is_as_written(folder / name)]


def _write_history(file: Path, start: Start, step: int) -> None:
    """Write the lines of metrics.jsonl up to the checkpoint, from the run that saved it."""
    if start.checkpoint is None:
        file.touch()
        return
    run = start.folder
    if not start.is_own:
        run = start.checkpoint.absolute().parent.parent
        if not (run / METRICS).exists():  # The checkpoint may be named through a link.
            run = start.checkpoint.resolve().parent.parent
    metadata = read_run_metadata(start.checkpoint)
    lost = metadata["rows"] - copy_rows(run, file, step, metadata)
    if start.is_own and lost > 0:
        log.warning(f"{run / METRICS} has lost {lost} of its rows. The training needs none.")


def _back_up_records(start: Start, history: Path, backup: Backup) -> None:
    """Back up the summary, the config and the metrics, where a resume would lose a part of them."""
    folder = start.folder
    summary_file = folder / "summary.json"
    summary = read_summary(folder)
    was_finished = summary.get("status") == "finished"
    if not summary:  # It is damaged, or the user's own.
        backup.move(summary_file)
    if was_finished or start.differences:
        backup.copy(summary_file, *_resolved_configs(folder))
    if was_finished:  # First, so that a kill leaves no finished run without its results.
        write_file(summary_file, to_json(summary | {"status": "running"}, 2))
    if (folder / METRICS).is_file() and not filecmp.cmp(folder / METRICS, history, shallow=False):
        backup.copy(folder / METRICS)


def restore_best(file: Path, best: Best, backup: Backup) -> None:
    """Make sure that the file holds the best weights, and back it up if it holds anything else."""
    if best.record is None:
        backup.move(file)
        return
    weights = best.weights
    if not holds(file, weights, best.facts) or read_safetensors(ReadWeights(file)).fault:
        with replacing(file) as restored:
            write_weights(restored, weights, best.facts)
            backup.move(file)
