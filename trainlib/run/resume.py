"""Decide from which checkpoint a run starts, given `resume` and what its folder holds."""

import os
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

from trainlib.checkpoint.store import find_checkpoint, run_metadata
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
    eval_results,
    everything_of_a_run,
    final_results,
    is_used,
)
from trainlib.run.identity import Differences, Identity
from trainlib.run.summary import Record, damaged_weights, is_restart_of, read_record


@dataclass
class Start:
    """Where a launch starts. It is decided before anything is written.

    Attributes:
        folder: The run's folder.
        checkpoint: The checkpoint to load, or None to start from the beginning.
        is_own: False if the checkpoint is another run's.
        origin: The path that `resume` gave when the run began, relative to `folder`.
        is_named: Whether `resume` is a path, which lets the launch differ from the stored run.
        finished: Whether the stored run has finished.
        repairs: Whether a finished run finishes again, to restore lost files. Then `finished` is
            False.
        must_be_exact: Whether it must continue just as an uninterrupted run would have.
        keep: The value of `checkpoint.keep` to use.
        keep_was_typed: Whether that value came from a command line, now or earlier.
        tracker_ids: The ids under which trackers such as W&B continue their runs.
        differences: How this launch differs from the stored run.
        warnings: The lines to show the user.
    """

    folder: Path
    checkpoint: Path | None = None
    is_own: bool = True
    origin: str | None = None
    is_named: bool = False
    finished: bool = False
    repairs: bool = False
    must_be_exact: bool = False
    keep: int | None = None
    keep_was_typed: bool = False
    tracker_ids: dict[str, str] = field(default_factory=dict)
    differences: Differences = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def resumes_in_place(self) -> bool:
        """Whether it continues from a checkpoint in its own folder."""
        return self.checkpoint is not None and self.is_own


def read_run_metadata(checkpoint: Path) -> Record:
    """Return what a `Run` stored about itself in a checkpoint, or raise if none did."""
    metadata = run_metadata(checkpoint)
    if not metadata:
        raise UserError(
            f"{checkpoint} was not saved by train.py. For its weights, use --init_from."
        )
    return metadata


def decide_start(cfg: Config, identity: Identity, folder: Path, *, exports: bool) -> Start:
    """Return where this launch starts in the locked folder, or raise if it must not.

    `exports` says whether the recipe has an `export`, whose folder a finished run must then have.
    """
    start = Start(folder)
    record = read_record(folder)
    check_links(folder, record)
    if not cfg.output_dir and not record:
        start.warnings += mention_unfinished_run(cfg, identity, folder)
    # With `resume: never`, a job starts over once, and not each time that it is requeued.
    if cfg.resume != "never" or (is_restart_of(record) and not identity.changed_settings(record)):
        _find_checkpoint(start, cfg, identity, record)
    if start.checkpoint is not None or start.finished:
        _compare_with_stored_run(start, cfg, identity, record)
    elif cfg.resume == "latest":
        start.warnings.append(f"There is no checkpoint in {folder}: starting from the beginning.")
    if start.finished and not start.differences:
        _plan_repair(start, record, exports=exports)
    _inherit_keep(start, cfg, record if start.resumes_in_place else {})
    if start.checkpoint and not (start.finished or start.repairs):
        start.must_be_exact = cfg.resume in ("auto", "never")
    if not start.finished or start.differences:
        check_inputs(cfg, folder, paths_to_replace(start), is_new=start.checkpoint is None)
    return start


def paths_to_replace(start: Start) -> list[Path]:
    """Return what this start moves to replaced/, in that order."""
    if not (start.checkpoint and start.is_own):
        return everything_of_a_run(start.folder)
    step = read_run_metadata(start.checkpoint)["progress"]["step"]
    # A repair brings the same weights back, so their scores hold.
    scores = [] if start.repairs else eval_results(start.folder)
    return scores + after_step(start.folder, step) + final_results(start.folder)


def _inherit_keep(start: Start, cfg: Config, record: Record) -> None:
    """Choose checkpoint.keep: the resumed run's value, unless this launch gives another.

    A value that was typed yields only to another typed one, so that no config file prunes more.
    """
    key = "checkpoint.keep"
    was_typed = record.get("keep_was_typed", False)
    is_typed = key in cfg.source.as_typed
    is_given = cfg.source.gives(key) or cfg.checkpoint.keep != Config().checkpoint.keep
    if is_typed or (is_given and not was_typed) or key not in record.get("settings", {}):
        start.keep = cfg.checkpoint.keep
        start.keep_was_typed = is_typed
    else:
        start.keep = record["settings"][key]
        start.keep_was_typed = was_typed


def _find_checkpoint(start: Start, cfg: Config, identity: Identity, record: Record) -> None:
    """Set `start.checkpoint` to the folder's own newest one, or to one that `resume` names.

    `--resume OTHER` starts from that checkpoint only the first time. If the same command is
    repeated, as after a preemption, it continues from the run's own newest checkpoint.
    """
    folder = start.folder
    origin = origin_of(cfg, folder)
    # Moving a run changes the relative path to its origin, so the text of `resume` counts too.
    has_same_text = origin and record.get("settings", {}).get("resume") == cfg.resume
    is_same_origin = record.get("origin") == origin or has_same_text
    is_repeat = is_same_origin and identity.is_same_command(record)
    # A repeated command is an ordinary resume, so it must not accept data that have changed.
    has_other_data = is_repeat and (identity.differences(record) or identity.changed_data(record))
    start.is_named = origin is not None and not has_other_data

    own_checkpoints = (folder / "checkpoints").resolve()
    means_own_newest = origin in (None, ".", os.path.relpath(own_checkpoints, folder.resolve()))
    if means_own_newest or is_repeat:
        start.origin = record.get("origin")
        start.checkpoint = find_checkpoint(folder)
        start.finished = record.get("status") == "finished"
        if start.checkpoint or is_repeat:
            start.tracker_ids = record.get("trackers", {})
    if origin is not None and start.checkpoint is None and not start.finished:
        start.origin = origin
        start.checkpoint = _named_checkpoint(cfg.resume)
        start.is_named = True
        start.is_own = start.checkpoint.resolve().parent == own_checkpoints


def _named_checkpoint(resume: str) -> Path:
    """Return the checkpoint that `resume` names, or the newest one in the folder that it names."""
    path = Path(resume).expanduser()
    if not path.is_dir():
        for_a_file = "For weights, use --init_from."
        hint = for_a_file if path.is_file() else did_you_mean(resume, RESUME_MODES)
        raise UserError(f"resume: there is no folder {path}. {hint}")
    checkpoint = find_checkpoint(path)
    if checkpoint is None:
        raise UserError(f"resume: there is no checkpoint in {path}.")
    return checkpoint


def _compare_with_stored_run(start: Start, cfg: Config, identity: Identity, record: Record) -> None:
    """Set `start.differences`, and raise if there are any that `resume` does not accept."""
    stored = read_run_metadata(start.checkpoint) if start.checkpoint else record
    start.differences = identity.differences(stored)
    if start.finished:
        # A launch that shortens a run can finish it without saving. Then only the summary has the
        # final settings, and a command that matches them changes nothing.
        from_summary = identity.differences(record)
        start.differences = (start.differences | from_summary) if from_summary else {}
    # The summary has the code and data of the last launch, which may be newer than the checkpoint.
    last_launch = record if start.is_own else stored
    start.differences |= identity.changed_code(last_launch) | identity.changed_data(last_launch)

    accepts = cfg.resume == "latest" or (start.is_named and not _has_unexplained_samples(start))
    if start.differences and not (accepts and start.checkpoint):
        raise UserError(_describe_refusal(start, cfg))
    if start.checkpoint is not None:
        _refuse_skipping_past_steps(start.checkpoint, cfg, stored)
    start.warnings += [f"Changed {change}" for change in start.differences.values()]
    key = "train.micro_batch_size"
    if stored.get("settings", {}).get(key) != identity.settings[key] and not start.finished:
        start.warnings.append(f"{key} has changed: random draws and batch statistics will too.")


def _has_unexplained_samples(start: Start) -> bool:
    """Return whether samples have changed, and nothing else has that would be a reason for it."""
    reasons = ("seed", "data", "recipe", "code", "file ", "splits", "samples in ", "content of ")
    if any(key.startswith(reasons) for key in start.differences):
        return False
    return any(key.startswith("samples of ") for key in start.differences)


def _describe_refusal(start: Start, cfg: Config) -> str:
    """Return a message that lists the differences, and the commands that the user can choose."""
    stored_in = start.folder if start.is_own else start.checkpoint
    lines = [f"{stored_in} holds a run with other settings, code or data:"]
    lines += [f"  {change}" for change in start.differences.values()]
    if _has_unexplained_samples(start):
        lines.append(CAUSES)
    if not start.is_own:
        return "\n".join([*lines, "To take only its weights, use --init_from."])
    command = partial(command_for, cfg.source)
    if start.checkpoint:
        goal = "To continue it, if steps are left" if start.finished else "To continue it"
        lines.append(f"{goal}, run: {command(start.folder, resume='latest')}")
    lines.append(f"To back it up and start over, run: {command(start.folder, resume='never')}")
    siblings = (Path(f"{start.folder}-{number}") for number in count(2))
    unused = next(folder for folder in siblings if not is_used(folder))
    lines.append(f"To leave it and start a new run, run: {command(unused)}")
    return "\n".join(lines)


def _refuse_skipping_past_steps(checkpoint: Path, cfg: Config, stored: Record) -> None:
    """Raise if `train.skip_steps` has gained a step whose update the checkpoint holds already."""
    skipped = stored.get("settings", {}).get("train.skip_steps", ())
    for step in cfg.train.skip_steps:
        if step not in skipped and step <= stored["progress"]["step"]:
            raise UserError(
                f"train.skip_steps cannot leave out step {step}: its update is in {checkpoint} "
                "already. Name an earlier checkpoint with --resume, or start over with --resume "
                f"never. `trainlib replay RUN --step {step}` prints the command."
            )


def _plan_repair(start: Start, summary: Record, *, exports: bool) -> None:
    """If a finished run has lost a file, let it finish once more from its last checkpoint."""
    faults = list(damaged_weights(start.folder, summary).values())
    if exports and not (start.folder / "export").exists():
        faults.append("export is missing")
    if find_config(start.folder) is None:
        faults.append("config.yaml is missing or damaged")
    if faults:
        start.repairs = start.checkpoint is not None
        start.finished = not start.repairs
        remedy = "Its checkpoint restores that." if start.repairs else "It has no checkpoint left."
        start.warnings.append(f"In {start.folder}, {'; '.join(faults)}. {remedy}")
