"""Which run a command means. docs/runs.md has the rules."""

import os
import re
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from trainlib.checkpoint.store import by_step
from trainlib.config.schema import Config
from trainlib.distributed.accelerator import choose_precision
from trainlib.errors import UserError, name_some
from trainlib.recipe.code import has_digest
from trainlib.recipe.notebook import edited_for_scoring
from trainlib.run.commands import command_for
from trainlib.run.folder import is_used
from trainlib.run.identity import Differences, Identity
from trainlib.run.lock import FolderInUse, FolderLock
from trainlib.run.summary import Record, is_restart_of, read_record

RESUME_MODES = ("auto", "latest", "never")
Records = dict[Path, Record]  # The runs of one name by their folders, newest first.


def lock_chosen_folder(cfg: Config, identity: Identity) -> tuple[Path, FolderLock]:
    """Choose and lock the folder that a training command means."""
    folder = Path(cfg.output_dir).expanduser() if cfg.output_dir else _run_to_resume(cfg, identity)
    if folder is not None:
        return folder, FolderLock(folder, wait=3)  # Time enough for a killed run's processes to go.
    for number in count(max(_runs_named(cfg.source.name), default=0) + 1):
        folder = _numbered_folder(cfg.source.name, number)
        if not is_used(folder):
            try:
                return folder, FolderLock(folder, wait=0)
            except FolderInUse:
                continue  # Another launch has just taken this number.
    raise AssertionError


def _run_to_resume(cfg: Config, identity: Identity) -> Path | None:
    """Return the run that a command without `output_dir` continues, or None to start a new one.

    As a rule, that is the newest run with the same settings and code. If that one has finished, a
    new run starts, even if an older one is unfinished.
    """
    records = _read_records(cfg)
    if cfg.resume == "latest" and records:
        return _latest_run(cfg, identity, records)
    for folder, record in records.items():
        origin = origin_of(cfg, folder)
        if origin == ".":  # `resume` names this very run.
            return folder
        if origin not in (None, record.get("origin")):  # It did not start from what `resume` names.
            continue
        if cfg.resume == "never" and not is_restart_of(record):  # A requeued job does resume.
            continue
        if identity.is_same_command(record):
            return None if record["status"] == "finished" else folder
    return None


def _latest_run(cfg: Config, identity: Identity, records: Records) -> Path:
    """Return the unfinished run with these settings, or else the newest, for `resume: latest`.

    It raises if an older run differs from the command in fewer settings than the newest.
    """
    unfinished = _unfinished_run(identity, records)
    if unfinished is not None:
        return unfinished
    changes = {folder: identity.changed_settings(record) for folder, record in records.items()}
    closest = min(changes, key=lambda folder: len(changes[folder]))
    if closest != next(iter(records)):
        _refuse_to_choose(cfg, changes)
    return closest


def _unfinished_run(identity: Identity, records: Records) -> Path | None:
    """Return the newest run with the same settings that is unfinished and has a checkpoint."""
    for folder, record in records.items():
        can_resume = record["status"] != "finished" and by_step(folder / "checkpoints")
        if can_resume and not identity.changed_settings(record):
            return folder
    return None


def mention_unfinished_run(cfg: Config, identity: Identity, new_folder: Path) -> list[str]:
    """Return a warning if a new run starts although one with the same settings is unfinished.

    That happens after an edit of the code, for example, or with `resume: never`.
    """
    folder = _unfinished_run(identity, _read_records(cfg))
    if folder is None:
        return []
    command = command_for(cfg.source, folder, resume="latest")
    edits = identity.changed_code(read_record(folder)).values()
    return [
        *(f"Since {folder} was trained, {edit} has changed." for edit in edits),
        f"Starting {new_folder}. To continue the unfinished {folder} instead, run: {command}",
    ]


def origin_of(cfg: Config, folder: Path) -> str | None:
    """Return the path in `resume` relative to `folder`, or None if `resume` is not a path."""
    if cfg.resume in RESUME_MODES:
        return None
    return os.path.relpath(Path(cfg.resume).expanduser().resolve(), folder.resolve())


def output_folder(cfg: Config) -> Path:
    """Return the run that an eval or predict command means, or raise if that is ambiguous."""
    if cfg.output_dir:
        return Path(cfg.output_dir).expanduser()
    records = _read_records(cfg)
    if len(records) <= 1:
        return next(iter(records), _numbered_folder(cfg.source.name, 1))
    if run := run_of_the_weights(cfg):
        return run
    identity = _identity_before_launch(cfg)
    changes = {folder: identity.changed_settings(record) for folder, record in records.items()}
    # The sort is stable, so of the runs with the fewest differences, the newest comes first.
    for folder in sorted(records, key=lambda folder: len(changes[folder])):
        if _has_edited_code(records[folder]):
            changes[folder]["code"] = "other code"
        # These say only what to score, and how.
        if all(
            key.startswith(("eval.split", "eval.max_samples", "predict."))
            for key in changes[folder]
        ):
            return folder
    _refuse_to_choose(cfg, changes)


def _identity_before_launch(cfg: Config) -> Identity:
    """Return the settings of a command whose recipe is not imported yet."""
    return Identity.of(cfg, {"train.precision": choose_precision(cfg.train.precision)})


def precision_of_the_run(cfg: Config) -> Any:
    """Return the precision of the run that a command continues or scores, or else "auto".

    So a run with `train.precision: auto` keeps its precision on other hardware.
    """
    folders = [cfg.output_dir or _run_to_resume(cfg, _identity_before_launch(cfg))]
    if cfg.resume not in RESUME_MODES:  # It names a run, or a checkpoint in one.
        folders += [cfg.resume, Path(cfg.resume).absolute().parent.parent]
    for folder in filter(None, folders):
        record = read_record(Path(folder).expanduser())
        if record and (cfg.resume != "never" or is_restart_of(record)):
            return record.get("settings", {}).get("train.precision", "auto")
    return "auto"


def run_of_the_weights(cfg: Config) -> Path | None:
    """Return the run whose file or checkpoint `eval.weights` names, if it names one."""
    if cfg.eval.weights not in ("best", "last"):
        path = Path(cfg.eval.weights).expanduser().absolute()
        in_checkpoints = [p.parent for p in path.parents[:2] if p.name == "checkpoints"]
        for folder in (path, path.parent, *in_checkpoints):
            if (folder / "summary.json").is_file() and read_record(folder):
                return folder
    return None


def _has_edited_code(record: Record) -> bool:
    """Return whether a source file of the run's last launch is now missing or different."""
    launch = record.get("launches", [{}])[-1]
    if edited_for_scoring(launch.get("code", {})):
        return True
    files = launch.get("files", {})
    return not all(has_digest(Path(path), launch["code"][key]) for key, (_, path) in files.items())


def _numbered_folder(name: str, number: int) -> Path:
    return Path("runs") / (name if number == 1 else f"{name}-{number}")


def _runs_named(name: str) -> dict[int, Path]:
    """Return the runs among runs/<name>, runs/<name>-2 and so on by their numbers, newest first."""
    found = {}
    for folder in Path("runs").glob("*"):
        match = re.fullmatch(rf"{re.escape(name)}(?:-([2-9]|[1-9]\d+))?", folder.name)
        # The name is checked, since runs/net-2 may as well be the first run of a config net-2.yaml.
        if match and is_used(folder) and read_record(folder).get("name", name) == name:
            found[int(match[1] or 1)] = folder
    return dict(sorted(found.items(), reverse=True))


def _read_records(cfg: Config) -> Records:
    """Return the records of the runs that are named like this command's config or recipe."""
    folders = _runs_named(cfg.source.name).values()
    return {folder: record for folder in folders if (record := read_record(folder))}


def _refuse_to_choose(cfg: Config, changes: dict[Path, Differences]) -> NoReturn:
    """Raise an error that lists the runs, each with how it differs and its command."""
    lines = ["This command could mean several runs. Name one:"]
    for folder, changed in changes.items():
        lines.append(f"{folder} ({name_some(changed.values()) or 'the same settings'})")
        lines.append(f"  {command_for(cfg.source, folder)}")
    raise UserError("\n".join(lines))
