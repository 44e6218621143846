"""Which run a command means. docs/runs.md has the rules."""

import os
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from trainlib.checkpoint.store import by_step
from trainlib.config.schema import Config
from trainlib.distributed.accelerator import choose_precision
from trainlib.errors import UserError, name_some
from trainlib.recipe.code import has_digest
from trainlib.run.commands import command_for
from trainlib.run.folder import Busy, Claim, is_used, numbered, runs_named
from trainlib.run.identity import Identity
from trainlib.run.summary import is_restart_of, read_record

RESUME_MODES = ("auto", "latest", "never")
Records = dict[Path, dict[str, Any]]  # The runs of one name by their folders, newest first.


def claim_folder(cfg: Config, identity: Identity) -> tuple[Path, Claim]:
    """Choose and lock the folder that a training command means."""
    folder = Path(cfg.output_dir).expanduser() if cfg.output_dir else _run_to_resume(cfg, identity)
    if folder is not None:
        return folder, Claim(folder, wait=3)  # Time enough for a killed run's processes to go.
    for number in count(max(runs_named(cfg.source.name), default=0) + 1):
        folder = numbered(cfg.source.name, number)
        if not is_used(folder):
            try:
                return folder, Claim(folder, wait=0)
            except Busy:
                continue
    raise AssertionError


def _run_to_resume(cfg: Config, identity: Identity) -> Path | None:
    """Return the newest run with the same settings and code, if it is unfinished."""
    records = _read_records(cfg)
    if cfg.resume == "latest" and records:
        return _latest_run(cfg, identity, records)
    for folder, record in records.items():
        origin = origin_of(cfg, folder)
        if origin == ".":  # `resume` names this very run.
            return folder
        if origin not in (None, record.get("origin")):
            continue
        if cfg.resume == "never" and not is_restart_of(record):
            continue
        if identity.is_same_command(record):
            return None if record["status"] == "finished" else folder
    return None


def _latest_run(cfg: Config, identity: Identity, records: Records) -> Path:
    """Return the newest run, unless the command fits an older one better."""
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
    """Return a line with the command that continues the run beside which this one starts."""
    folder = _unfinished_run(identity, _read_records(cfg))
    if folder is None:
        return []
    command = command_for(cfg.source, folder, {"resume": "latest"})
    return [f"Starting {new_folder}. To continue the unfinished {folder} instead, run: {command}"]


def origin_of(cfg: Config, folder: Path) -> str | None:
    """Return the folder that `resume` names, if it names one, as seen from a run's folder."""
    if cfg.resume in RESUME_MODES:
        return None
    return os.path.relpath(Path(cfg.resume).expanduser().resolve(), folder.resolve())


def output_folder(cfg: Config) -> Path:
    """Return the run's folder in the modes eval and predict."""
    if cfg.output_dir:
        return Path(cfg.output_dir).expanduser()
    records = _read_records(cfg)
    if len(records) <= 1:
        return next(iter(records), numbered(cfg.source.name, 1))
    if named := run_of_the_weights(cfg):
        return named
    identity = Identity.of(cfg, {"train.precision": choose_precision(cfg.train.precision)})
    changes = {folder: identity.changed_settings(record) for folder, record in records.items()}
    for folder in sorted(records, key=lambda folder: len(changes[folder])):
        if _has_edited_code(records[folder]):
            changes[folder]["code"] = "other code"
        if changes[folder].keys() <= {"eval.split", "eval.max_samples"}:  # They say what to score.
            return folder
    _refuse_to_choose(cfg, changes)


def run_of_the_weights(cfg: Config) -> Path | None:
    """Return the run whose file or checkpoint `eval.weights` names, if it names one."""
    if cfg.eval.weights not in ("best", "last"):
        path = Path(cfg.eval.weights).expanduser().absolute()
        in_checkpoints = [p.parent for p in path.parents[:2] if p.name == "checkpoints"]
        for folder in (path, path.parent, *in_checkpoints):
            if (folder / "summary.json").is_file() and read_record(folder):
                return folder
    return None


def _has_edited_code(record: dict[str, Any]) -> bool:
    launch = record.get("launches", [{}])[-1]
    files = launch.get("files", {})
    return not all(has_digest(Path(files[key][1]), launch["code"][key]) for key in files)


def _read_records(cfg: Config) -> Records:
    records = {folder: read_record(folder) for folder in runs_named(cfg.source.name).values()}
    return {folder: record for folder, record in records.items() if record}


def _refuse_to_choose(cfg: Config, changes: dict[Path, dict[str, str]]) -> NoReturn:
    lines = ["This command could mean several runs. Name one:"]
    for folder, changed in changes.items():
        lines.append(f"{folder} ({name_some(changed.values()) or 'the same settings'})")
        lines.append(f"  {command_for(cfg.source, folder, {})}")
    raise UserError("\n".join(lines))
