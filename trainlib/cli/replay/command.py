"""`trainlib replay`: choose the step, have it trained again, and write the report."""

import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

from trainlib.checkpoint.files import remove, to_json, write_file, writing
from trainlib.checkpoint.weight_files import NOT_SAVING, write_weights
from trainlib.cli.replay.agreement import compare_with_log
from trainlib.cli.replay.examination import AFTER, BEFORE
from trainlib.cli.replay.going_on import START, command_to_go_on
from trainlib.cli.replay.picture import draw_layers
from trainlib.cli.replay.report import describe_step, mean_loss, show_report, whole_batch
from trainlib.cli.replay.scratch import Scratch
from trainlib.cli.replay.spikes import worst_row, worst_spike
from trainlib.cli.replay.stored import StoredRun
from trainlib.cli.trial import Findings
from trainlib.config.reading import load_yaml
from trainlib.config.run_config import is_run_folder
from trainlib.errors import RunError, UserError

REPORT, PICTURE, BATCH = "report.json", "layers.png", "batch.safetensors"
_FILES = (REPORT, PICTURE, BATCH, BEFORE, AFTER)


def replay(
    run: Path,
    *,
    step: int | None = None,
    to: Path | None = None,
    pdb: bool = False,
    script: Path | None = None,
    processes: int | None = None,
) -> None:
    stored = StoredRun(run, script, processes)
    _check_destination(to or Path("replays", "step"), run)
    if step is not None:
        _check_step(stored, step)
    with tempfile.TemporaryDirectory(prefix="trainlib-replay-") as folder:
        scratch = Scratch(stored, Path(folder))
        if step is None and stored.status == "failed":
            step, findings = _examine_death(stored, scratch, pdb)
        else:
            step = step or _find_spike(stored, scratch)
            findings = _examine(stored, scratch, step, pdb)
        if not _has_reached(findings):
            raise _ended_early(findings, step)
        to = to or Path("replays", f"{run.resolve().name}-step-{step}")
        report = _write_report(stored, scratch, step, findings, to)
    show_report(report, to)


def _check_destination(to: Path, run: Path) -> None:
    if to.resolve().is_relative_to(run.resolve()) or is_run_folder(to):
        raise UserError(f"A replay writes into no run's folder. Pass another --to than {to}.")
    if to.exists() and not to.is_dir():
        raise UserError(f"--to takes a folder, and {to} is a file.")
    is_ours = (to / REPORT).is_file() and b'"logged_figures"' in (to / REPORT).read_bytes()
    for path in (to / name for name in (*_FILES, START)):
        if path.exists() and not is_ours:
            raise UserError(f"The replay would overwrite {path}. Pass another --to.")
        if run.resolve().is_relative_to(path.resolve()):
            raise UserError(f"The replay would overwrite {path}, with the run. Pass another --to.")


def _check_step(run: StoredRun, step: int) -> None:
    if step < 1:
        raise UserError(f"Steps count from 1, so there is no step {step}.")
    if run.status not in ("finished", "interrupted", "failed"):
        return  # A live or a killed run may be past its last row.
    if step > (last := max(run.last_step, run.raised_at or 0)):
        raise UserError(f"{run.folder} has no step {step}: its last is {last} ({run.status}).")


def _examine(run: StoredRun, scratch: Scratch, step: int, pdb: bool) -> list[Findings]:
    """It trains on to the row that has this step in its means, so that there is one to compare."""
    rows = (row["step"] for row in run.history if row["step"] >= step and "train/loss" in row)
    later_launches = (each["step"] for each in run.launches if each["step"] >= step)
    until = min([next(rows, step), *later_launches])
    return scratch.train(range(step, until + 1), examine=True, pdb=pdb)[-1]


def _has_reached(findings: list[Findings]) -> bool:
    return all("micro_batches" in each for each in findings)


def _examine_death(run: StoredRun, scratch: Scratch, pdb: bool) -> tuple[int, list[Findings]]:
    """An exception came in the step after the last one that counted, or else before that began."""
    step, error = run.record["step"], run.record.get("error", "")
    if run.diverged_at:
        step = run.diverged_at
    elif NOT_SAVING in error:  # They may have overflowed at any step since the last save.
        step = max(step, 1)
        saved = max((at for at, _ in run.checkpoints() if at < step), default=0)
        legs = scratch.train(range(saved + 1, step + 1))
        step = min(step, *(each["overflowed_at"] for leg in legs for each in leg))
    else:
        print(f"The run died after step {step}.")
        findings = _examine(run, scratch, step + 1, pdb)
        if _has_reached(findings) or not step or findings[0]["step"] < step:
            return step + 1, findings
        scratch.notes.append(f"The run died before step {step + 1} began, of: {error}")
        return step, _examine(run, scratch, step, pdb)
    print(f"The run died of step {step}.")
    return step, _examine(run, scratch, step, pdb)


def _find_spike(run: StoredRun, scratch: Scratch) -> int:
    steps = worst_row(run)
    if len(steps) == 1:
        print(f"The worst spike in the log is at step {steps[0]}.")
        return steps[0]
    print(f"The worst spike in the log is in the mean of steps {steps[0]} to {steps[-1]}.")
    legs = scratch.train(steps)
    returned: dict[int, list[dict[str, float]]] = {}  # By each process, at each step.
    for findings in (each for leg in legs for each in leg):
        for step, figures in findings["steps"].items():
            returned.setdefault(step, []).append(figures)
    losses = {}
    for step in sorted(returned):
        is_sound = run.is_scaled or math.isfinite(returned[step][0]["grad_norm"])
        losses[step] = mean_loss(returned[step]) if is_sound else math.inf
    if max(losses, default=0) < steps[0]:
        raise _ended_early(legs[-1], steps[0])
    step = worst_spike(losses, after=steps[0] - 1)
    print(f"The worst of those is step {step}.")
    return step


def _first_error(findings: list[Findings]) -> Findings:
    """The process that failed, rather than those that then lost their connection to it."""
    return min(findings, key=lambda each: (not each["error"], "by peer" in str(each["error"])))


def _ended_early(findings: list[Findings], step: int) -> Exception:
    first = _first_error(findings)
    if not first["error"]:
        return UserError(f"The run has no step {step}: it ends at step {first['step']}.")
    return RunError(
        f"The replay fails at or after step {first['step']}, before step {step} begins:\n"
        + (first["traceback"] or first["error"]).strip()
    )


def _write_report(
    run: StoredRun, scratch: Scratch, step: int, findings: list[Findings], to: Path
) -> dict[str, Any]:
    described, failed = describe_step(findings), _first_error(findings)
    is_finite = described["first_nonfinite"] is None
    agreement = compare_with_log(run, scratch, step, is_finite=is_finite, error=failed["error"])
    described["notes"] += scratch.notes
    if run.is_scaled and not is_finite and described["first_nonfinite"]["what"] == "gradient":
        described["notes"].append(
            "In fp16, the loss scale makes a gradient overflow now and then. That alone is no "
            "fault: the run drops the update and lowers the scale."
        )
    if step == run.raised_at and not failed["error"]:
        described["notes"].append(
            f"The run died of an error that the replay does not meet: {run.record['error']}"
        )
    is_left_out = step in load_yaml(run.launch_of(step)["config"])["train"].get("skip_steps", ())
    if is_left_out:
        described["notes"].append("train.skip_steps leaves this step out, so it made no update.")

    _check_destination(to, run.folder)
    with writing(to):
        to.mkdir(parents=True, exist_ok=True)
        for name in (*_FILES[1:], START):
            remove(to / name)
        for file in scratch.results.iterdir():
            shutil.move(file, to)
        write_weights(to / BATCH, whole_batch(findings), {"step": step})
        if described["layers"]:
            draw_layers(described["layers"], f"Step {step}", to / PICTURE)
        command = None if is_left_out else command_to_go_on(run, scratch, step, to)
    report = {"run": str(run.folder), "step": step, "logged_figures": agreement}
    # The message of a step that is not finite would only repeat what the report says.
    has_news = failed["traceback"] or is_finite
    report |= {"error": failed["error"] if has_news else None, "traceback": failed["traceback"]}
    report["files"] = [name for name in _FILES if name == REPORT or (to / name).exists()]
    report |= {"command": command, **described}
    write_file(to / REPORT, to_json(report, indent=2))
    return report
