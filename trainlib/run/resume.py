"""Decide, from `resume` and what is on the disk, where a run writes and where it starts."""

import os
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from trainlib.checkpoint.store import find_checkpoint, run_facts
from trainlib.config.run_config import find_config
from trainlib.config.schema import Config
from trainlib.errors import UserError, did_you_mean, name_some
from trainlib.run.fingerprint import CAUSES
from trainlib.run.folder import (
    Busy,
    Claim,
    after_step,
    check_inputs,
    check_links,
    everything_of_a_run,
    final_results,
    is_used,
    numbered,
    runs_named,
    scores,
)
from trainlib.run.identity import Identity, explains_other_samples
from trainlib.run.summary import is_restart_of, read_record, weight_faults

_MODES = ("auto", "latest", "never")
GO_ON_ANYWAY = "To go on with a run that differs from an uninterrupted one, add --resume latest."


@dataclass
class Start:
    """Where a run starts. Nothing has been written yet."""

    folder: Path
    checkpoint: Path | None = None
    origin: str | None = None  # The folder that `resume` named, seen from `folder`.
    is_own: bool = True  # Whether the checkpoint lies in `folder`.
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


def claim_folder(cfg: Config, identity: Identity) -> tuple[Path, Claim]:
    """`output_dir`, or else the one of runs/<name>, runs/<name>-2, ... that is meant."""
    if cfg.output_dir is not None:
        folder = Path(cfg.output_dir).expanduser()
        return folder, Claim(folder, wait=3)  # Time enough for a killed run's processes to go.
    existing = runs_named(cfg.source.name)
    for folder in existing.values():
        if _is_meant(folder, cfg, identity):
            return folder, Claim(folder, wait=3)
    for number in count(max(existing, default=0) + 1):
        if not is_used(folder := numbered(cfg.source.name, number)):
            try:
                claim = Claim(folder, wait=0)
            except Busy:
                continue
            return folder, claim
    raise AssertionError


def _is_meant(folder: Path, cfg: Config, identity: Identity) -> bool:
    if cfg.resume == "latest":
        return True
    summary = read_record(folder)
    if cfg.resume == "never":
        return _is_requeued(summary, identity)
    if cfg.resume != "auto":
        if (origin := _origin(cfg, folder)) == ".":
            return True
        if summary.get("origin") != origin:
            return False
    # An unfinished run with other code or data is still the one that is meant, and is refused.
    edits = identity.changed_code(summary) | identity.changed_data(summary)
    is_outdated = summary.get("status") == "finished" and edits
    return "settings" in summary and not identity.differences(summary) and not is_outdated


def _is_requeued(record: dict[str, Any], identity: Identity) -> bool:
    """With `resume: never`, a job starts anew once, and not each time that it is requeued."""
    return is_restart_of(record) and not identity.differences(record)


def _origin(cfg: Config, folder: Path) -> str:
    return os.path.relpath(Path(cfg.resume).expanduser().resolve(), folder.resolve())


def decide(cfg: Config, identity: Identity, folder: Path, *, exports: bool) -> Start:
    start, record = Start(folder), read_record(folder)
    check_links(folder, record)
    if cfg.resume != "never" or _is_requeued(record, identity):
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
        unsaved = stored_facts(start.checkpoint).get("unsaved")
        if unsaved and start.must_be_exact:
            raise UserError(
                f"{start.checkpoint} lacks {name_some(unsaved)}. Return optimizers from the "
                "recipe's build_optimizers, train only the model's parameters, and start anew "
                f"with --resume never. {GO_ON_ANYWAY}"
            )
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
    origin = None if cfg.resume in _MODES else _origin(cfg, folder)
    # Seen from a run that has moved, its origin lies elsewhere, but is still written alike.
    is_written_alike = origin and record.get("settings", {}).get("resume") == cfg.resume
    is_same_origin = record.get("origin") == origin or is_written_alike
    is_same_command = is_same_origin and not (
        identity.differences(record) or identity.changed_code(record)
    )
    own_checkpoints = os.path.relpath((folder / "checkpoints").resolve(), folder.resolve())
    if origin in (None, ".", own_checkpoints) or is_same_command:
        start.origin = record.get("origin")
        start.checkpoint = find_checkpoint(folder)
        start.finished = record.get("status") == "finished"
        if start.checkpoint or is_same_command:
            start.tracker_ids = record.get("trackers", {})
    if start.checkpoint is None and origin is not None and not start.finished:
        start.origin, start.checkpoint = origin, _named_checkpoint(cfg.resume)
        start.is_own = start.checkpoint.resolve().parent == (folder / "checkpoints").resolve()


def _compare(start: Start, cfg: Config, identity: Identity, record: dict[str, Any]) -> None:
    """Note how this launch differs from the stored run, or refuse it."""
    stored = stored_facts(start.checkpoint) if start.checkpoint else record
    start.differences = identity.differences(stored)
    if start.finished:  # It may have been cut short, under settings that no checkpoint has seen.
        since_the_end = identity.differences(record)
        start.differences = start.differences | since_the_end if since_the_end else {}
    last_launch = record if start.is_own else stored
    edits = identity.changed_code(last_launch) | identity.changed_data(last_launch)
    is_refused = bool(start.differences and cfg.resume == "auto" and cfg.output_dir)
    start.differences |= edits
    if edits and cfg.resume != "latest":  # A checkpoint that is named takes what can be explained.
        is_refused |= cfg.resume in _MODES or not explains_other_samples(start.differences)
    if is_refused or (start.differences and start.checkpoint is None):
        raise UserError(_refusal(start))
    if start.checkpoint is not None:
        _refuse_skipping_the_past(start.checkpoint, cfg, stored)
    start.notices += [f"Changed {change}" for change in start.differences.values()]
    if not edits and (edited := identity.edited_files(last_launch)):
        start.notices.append(f"Going on after the failure, with the edited {name_some(edited)}.")
    for name, now in identity.recipe.code_hashes().items():  # A run that has no code/ has these.
        if last_launch.get("code", {}).get(name, now) != now:
            start.notices.append(f"Note that {name} has changed since this run was saved.")
    key = "train.micro_batch_size"
    if stored.get("settings", {}).get(key) != identity.settings[key] and not start.finished:
        start.notices.append(f"{key} has changed: random draws and batch statistics will too.")


def _refusal(start: Start) -> str:
    place = start.folder if start.is_own else start.checkpoint
    lines = [f"{place} holds a run with other settings, code or data:"]
    lines += [f"  {change}" for change in start.differences.values()]
    if not explains_other_samples(start.differences) and any(
        "samples of" in k for k in start.differences
    ):
        lines.append(CAUSES)
    if not start.is_own:
        return "\n".join([*lines, "To take only its weights, use --init_from."])
    if start.checkpoint:
        lines.append("Continue it with the new ones: --resume latest")
    lines.append("Start anew, moving it aside:    --resume never")
    lines.append("Leave it as it is:              --output_dir ANOTHER_FOLDER")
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
        hint = "For weights, use --init_from." if path.exists() else did_you_mean(resume, _MODES)
        raise UserError(f"resume: there is no folder {path}. {hint}")
    if (checkpoint := find_checkpoint(path)) is None:
        raise UserError(f"resume: there is no checkpoint in {path}.")
    return checkpoint
