"""Decide, from `resume` and what is on the disk, where a run writes and where it starts."""

import os
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from trainlib.checkpoint.store import find_checkpoint, run_facts
from trainlib.config.run_config import find_config
from trainlib.config.schema import Config
from trainlib.errors import UserError, did_you_mean
from trainlib.run.choosing import RESUME_MODES, mention_unfinished_run, origin_of
from trainlib.run.commands import command_for
from trainlib.run.fingerprint import CAUSES
from trainlib.run.folder import (
    after_step,
    check_inputs,
    check_links,
    everything_of_a_run,
    final_results,
    is_used,
    scores,
)
from trainlib.run.identity import Identity
from trainlib.run.summary import is_restart_of, read_record, weight_faults

GO_ON_ANYWAY = "To go on with a run that differs from an uninterrupted one, add --resume latest."


@dataclass
class Start:
    """Where a run starts. Nothing has been written yet."""

    folder: Path
    checkpoint: Path | None = None
    origin: str | None = None  # The folder that `resume` named, seen from `folder`.
    is_own: bool = True  # Whether the checkpoint lies in `folder`.
    is_named: bool = False  # Whether `resume` names it, and so accepts changes.
    finished: bool = False
    mends: bool = False  # Whether it had finished, and ends again to restore its files.
    must_be_exact: bool = False  # Whether it goes on without having been told to.
    keep: tuple[int | None, bool] = None, False  # checkpoint.keep, and whether it was typed.
    tracker_ids: dict[str, str] = field(default_factory=dict)  # Those of the run that goes on.
    differences: dict[str, str] = field(default_factory=dict)  # In settings, code or data.
    notices: list[str] = field(default_factory=list)


def stored_facts(checkpoint: Path) -> dict[str, Any]:
    if not (facts := run_facts(checkpoint)):
        raise UserError(
            f"{checkpoint} was not saved by train.py. For its weights, use --init_from."
        )
    return facts


def decide(cfg: Config, identity: Identity, folder: Path, *, exports: bool) -> Start:
    start, record = Start(folder), read_record(folder)
    check_links(folder, record)
    if not cfg.output_dir and not record:
        start.notices += mention_unfinished_run(cfg, identity, folder)
    # With `resume: never`, a job starts over once, and not each time that it is requeued.
    if cfg.resume != "never" or (is_restart_of(record) and not identity.changed_settings(record)):
        _find_checkpoint(start, cfg, identity, record)
    if start.checkpoint is not None or start.finished:
        _compare(start, cfg, identity, record)
    elif cfg.resume == "latest":
        start.notices.append(f"There is no checkpoint in {folder}: starting from the beginning.")
    if start.finished and not start.differences:
        _look_for_damage(start, record, exports)
    start.keep = _inherit_keep(cfg, record if start.checkpoint and start.is_own else {})
    if start.checkpoint and not (start.finished or start.mends):
        start.must_be_exact = cfg.resume in ("auto", "never")
    if not start.finished or start.differences:
        in_the_way = everything_of_a_run(folder)
        if start.checkpoint is not None and start.is_own:
            step = stored_facts(start.checkpoint)["progress"]["step"]
            in_the_way = [*final_results(folder), *scores(folder), *after_step(folder, step)]
        check_inputs(cfg, folder, in_the_way, is_new=start.checkpoint is None)
    return start


def _inherit_keep(cfg: Config, record: dict[str, Any]) -> tuple[int | None, bool]:
    """What was typed holds until another value is typed, so that no config file prunes it."""
    key, was_typed = "checkpoint.keep", record.get("keep_was_typed", False)
    is_typed = key in cfg.source.as_typed
    is_given = cfg.source.gives(key) or cfg.checkpoint.keep != Config().checkpoint.keep
    if is_typed or (is_given and not was_typed) or key not in record.get("settings", {}):
        return cfg.checkpoint.keep, is_typed
    return record["settings"][key], was_typed


def _find_checkpoint(start: Start, cfg: Config, identity: Identity, record: dict[str, Any]) -> None:
    folder = start.folder
    origin = origin_of(cfg, folder)
    # Seen from a run that has moved, its origin lies elsewhere, but is still written alike.
    is_written_alike = origin and record.get("settings", {}).get("resume") == cfg.resume
    is_same_origin = record.get("origin") == origin or is_written_alike
    is_same_command = is_same_origin and identity.is_same_command(record)
    has_other_data = is_same_command and (
        identity.differences(record) or identity.changed_data(record)
    )
    start.is_named = origin is not None and not has_other_data
    own_checkpoints = os.path.relpath((folder / "checkpoints").resolve(), folder.resolve())
    if origin in (None, ".", own_checkpoints) or is_same_command:
        start.origin = record.get("origin")
        start.checkpoint = find_checkpoint(folder)
        start.finished = record.get("status") == "finished"
        if start.checkpoint or is_same_command:
            start.tracker_ids = record.get("trackers", {})
    if start.checkpoint is None and origin is not None and not start.finished:
        start.origin, start.checkpoint = origin, _named_checkpoint(cfg.resume)
        start.is_named = True
        start.is_own = start.checkpoint.resolve().parent == (folder / "checkpoints").resolve()


def _compare(start: Start, cfg: Config, identity: Identity, record: dict[str, Any]) -> None:
    """Note how this launch differs from the stored run, or refuse it."""
    stored = stored_facts(start.checkpoint) if start.checkpoint else record
    start.differences = identity.differences(stored)
    if start.finished:  # It may have been cut short, under settings that no checkpoint has seen.
        since_the_end = identity.differences(record)
        start.differences = start.differences | since_the_end if since_the_end else {}
    last_launch = record if start.is_own else stored
    start.differences |= identity.changed_code(last_launch) | identity.changed_data(last_launch)
    accepts = cfg.resume == "latest" or (start.is_named and not _has_unexplained_samples(start))
    if start.differences and not (accepts and start.checkpoint):
        raise UserError(_refusal(start, cfg))
    if start.checkpoint is not None:
        _refuse_skipping_the_past(start.checkpoint, cfg, stored)
    start.notices += [f"Changed {change}" for change in start.differences.values()]
    key = "train.micro_batch_size"
    if stored.get("settings", {}).get(key) != identity.settings[key] and not start.finished:
        start.notices.append(f"{key} has changed: random draws and batch statistics will too.")


def _has_unexplained_samples(start: Start) -> bool:
    """Return whether samples have changed, and nothing else that would be a reason for that."""
    reasons = ("seed", "data", "recipe", "code", "file ", "splits", "samples in ", "content of ")
    if any(key.startswith(reasons) for key in start.differences):
        return False
    return any(key.startswith("samples of ") for key in start.differences)


def _refusal(start: Start, cfg: Config) -> str:
    place = start.folder if start.is_own else start.checkpoint
    lines = [f"{place} holds a run with other settings, code or data:"]
    lines += [f"  {change}" for change in start.differences.values()]
    if _has_unexplained_samples(start):
        lines.append(CAUSES)
    if not start.is_own:
        return "\n".join([*lines, "To take only its weights, use --init_from."])
    siblings = (Path(f"{os.path.normpath(start.folder)}-{number}") for number in count(2))
    unused = next(folder for folder in siblings if not is_used(folder))
    command = partial(command_for, cfg.source)
    if start.checkpoint:
        goal = "To continue it, if steps are left" if start.finished else "To continue it"
        lines.append(f"{goal}, run: {command(start.folder, {'resume': 'latest'})}")
    lines.append(f"To back it up and start over, run: {command(start.folder, {'resume': 'never'})}")
    lines.append(f"To leave it and start a new run, run: {command(unused, {})}")
    return "\n".join(lines)


def _refuse_skipping_the_past(checkpoint: Path, cfg: Config, stored: dict[str, Any]) -> None:
    skipped = stored.get("settings", {}).get("train.skip_steps", ())
    for step in cfg.train.skip_steps:
        if step not in skipped and step <= stored["progress"]["step"]:
            raise UserError(
                f"train.skip_steps cannot leave out step {step}: its update is in {checkpoint} "
                "already. Name an earlier checkpoint with --resume, or start anew with --resume "
                f"never. `trainlib replay RUN --step {step}` prints the command."
            )


def _look_for_damage(start: Start, summary: dict[str, Any], exports: bool) -> None:
    """A finished run that has lost a result ends once more, from its last checkpoint."""
    faults = list(weight_faults(start.folder, summary).values())
    if exports and not (start.folder / "export").exists():
        faults.append("export is missing")
    if find_config(start.folder) is None:
        faults.append("config.yaml is missing or damaged")
    if faults:
        start.mends = start.checkpoint is not None
        start.finished = not start.mends
        remedy = "Its checkpoint restores that." if start.mends else "It has no checkpoint left."
        start.notices.append(f"In {start.folder}, {'; '.join(faults)}. {remedy}")


def _named_checkpoint(resume: str) -> Path:
    path = Path(resume).expanduser()
    if not path.is_dir():
        hint = (
            "For weights, use --init_from." if path.exists() else did_you_mean(resume, RESUME_MODES)
        )
        raise UserError(f"resume: there is no folder {path}. {hint}")
    if (checkpoint := find_checkpoint(path)) is None:
        raise UserError(f"resume: there is no checkpoint in {path}.")
    return checkpoint
