"""Join the processes' findings into a report, write its files, and print it."""

import math
import os
import re
import shlex
import shutil
import sys
from collections import ChainMap
from itertools import count
from pathlib import Path
from typing import Any

from trainlib.checkpoint import store
from trainlib.checkpoint.files import link_or_copy, remove, to_json, write_file, writing
from trainlib.checkpoint.weight_files import write_weights
from trainlib.cli.output import drawing, format_table, use_log_scale
from trainlib.cli.replay.layers import Nonfinite
from trainlib.cli.replay.retraining import Retrainer, StoredRun
from trainlib.cli.replay.samples import CAUSES
from trainlib.cli.replay.watcher import AFTER, BEFORE
from trainlib.config.fields import escape
from trainlib.config.reading import load_yaml
from trainlib.config.run_config import is_run_folder
from trainlib.errors import UserError, name_some
from trainlib.loop.outputs import join
from trainlib.recipe.importing import RECIPE, SCRIPT
from trainlib.report.console import format_metric
from trainlib.report.history import METRICS
from trainlib.run.folder import is_used
from trainlib.run.identity import is_of_the_data
from trainlib.run.summary import Launch, read_record

REPORT = "report.json"
PICTURE = "layers.png"
BATCH = "batch.safetensors"
START = "start"  # The folder of what the printed command reads.
_OUTPUTS = (REPORT, PICTURE, BATCH, BEFORE, AFTER, START)
_SAMPLES_SHOWN = 8
_LAYERS_SHOWN = 12
_LAYERS_LABELLED = 80

Row = dict[str, Any]


def write_report(run: StoredRun, retrainer: Retrainer, step: int, to: Path) -> Row:
    """Write the report on the step that has been inspected. docs/replay.md lists its keys."""
    parts = [part for each in retrainer.findings for part in each["micro_batches"]]
    parts.sort(key=lambda part: part["number"])
    samples = [sample for part in parts for sample in part["samples"]]
    for row, sample in enumerate(samples):
        sample["row"] = row
    layers = retrainer.findings[0]["layers"]
    ending = retrainer.ending
    nonfinite = _first_nonfinite(retrainer, step, parts, samples, layers)
    is_left_out = step in _skipped_steps(run.launch_of(step))

    notes = [part["note"] for part in parts if part["note"]][:1] + retrainer.notes
    if any(sample["index"] is None for sample in samples):
        notes.append(
            "Samples have no index if they are streamed or generated, or if the collate function "
            "has dropped part of their micro-batch. They go by their row in the batch."
        )
    if run.is_fp16 and nonfinite and nonfinite["what"] == "gradient":
        notes.append(
            "In fp16, the loss scale makes a gradient overflow now and then. That alone is no "
            "fault: the run drops the update and lowers the scale."
        )
    if run.error and step == run.last_step and not ending["error"]:
        notes.append(f"The run failed with an error that the replay does not have: {run.error}")
    if is_left_out:
        notes.append("train.skip_steps leaves this step out, so it made no update.")

    check_destination(to, run.folder)
    with writing(to):
        to.mkdir(parents=True, exist_ok=True)
        for name in _OUTPUTS[1:]:
            remove(to / name)
            if (retrainer.folder / name).exists():
                shutil.move(retrainer.folder / name, to)
        write_weights(to / BATCH, _whole_batch(parts), {"step": step})
        if layers:
            _draw_layers(layers, f"Step {step}", to / PICTURE)
        command = None if is_left_out else _resume_command(run, retrainer, step, to / START)
    report = {
        "run": str(run.folder),
        "step": step,
        **retrainer.metrics.get(step, {"loss": None, "grad_norm": None}),
        "logged_figures": _compare_with_log(run, retrainer, step, is_finite=not nonfinite),
        "first_nonfinite": nonfinite,
        # The message of a step that is not finite would only repeat what the report says.
        "error": ending["error"] if ending["traceback"] or not nonfinite else None,
        "traceback": ending["traceback"],
        "notes": list(dict.fromkeys(notes)),
        "command": command,
        "samples": sorted(samples, key=_worst_first),
        "layers": layers,
    }
    write_file(to / REPORT, to_json(report, indent=2))
    return report


def check_destination(to: Path, run: Path) -> None:
    """A replay overwrites only what an earlier replay wrote."""
    if to.resolve().is_relative_to(run.resolve()) or is_run_folder(to):
        raise UserError(f"A replay writes into no run's folder. Pass another --to than {to}.")
    if to.exists() and not to.is_dir():
        raise UserError(f"--to takes a folder, and {to} is a file.")
    is_ours = (to / REPORT).is_file() and b'"logged_figures"' in (to / REPORT).read_bytes()
    for path in (to / name for name in _OUTPUTS):
        if (path.exists() and not is_ours) or run.resolve().is_relative_to(path.resolve()):
            raise UserError(f"The replay would overwrite {path}. Pass another --to.")


def print_report(report: Row, folder: Path) -> None:
    """Print the report's verdict, its worst samples and layers, and the command to continue."""
    print(report["logged_figures"]["text"])
    nonfinite = report["first_nonfinite"]
    heading = f"\nStep {report['step']}:"
    if report["loss"] is not None:
        heading += f" loss {format_metric(report['loss'])},"
        heading += f" gradient norm {format_metric(report['grad_norm'])}."
        if not nonfinite:
            heading += " All is finite."
    print(heading)
    if nonfinite:
        print(nonfinite["text"])
    if report["error"]:
        print(f"The replay ends with {report['error']}")
    for note in report["notes"]:
        print(note)

    samples = report["samples"][:_SAMPLES_SHOWN]
    order = "worst" if any(s["loss"] is not None or "fault" in s for s in samples) else "first"
    print(f"\nThe {order} {len(samples)} of {len(report['samples'])} samples:")
    _print_table(samples, ["index", "row", "loss", "items", "file", "name", "fault"])

    layers = report["layers"]
    if len(layers) > _LAYERS_SHOWN:
        print(f"\nThe {_LAYERS_SHOWN} of {len(layers)} layers with the largest gradients:")
        layers = sorted(layers, key=_gradient_size, reverse=True)[:_LAYERS_SHOWN]
    elif layers:
        print("\nThe layers:")
    _print_table(layers, ["name", "grad_norm", "weight_norm", "update_ratio"])

    print(f"\nIn {folder}: {', '.join(n for n in _OUTPUTS if (folder / n).is_file())}.")
    if report["command"]:
        print(f"To resume from before this step, and skip it:\n  {report['command']}")


def _first_nonfinite(
    retrainer: Retrainer, step: int, parts: list[Row], samples: list[Row], layers: list[Row]
) -> Nonfinite | None:
    """Return where the step's values first stop being finite.

    Returns None for a step that is finite, since such a step may well have infinite masks.
    """
    metrics = retrainer.metrics.get(step, {"loss": 0, "grad_norm": 0})
    if all(map(math.isfinite, metrics.values())) and step not in retrainer.overflows:
        return None
    faults: ChainMap[str, Nonfinite] = ChainMap(*(each["faults"] for each in retrainer.findings))
    inputs = dict.fromkeys(name for part in parts for name in part["nonfinite_parts"])
    is_made_by_module = "forward" in faults and faults["forward"]["what"] == "output"
    # With BatchNorm or a NaN in a second input, a module's fault can follow from a few samples'.
    bad_inputs = sum(sample.get("cause") == "input" for sample in samples)
    if inputs and (not is_made_by_module or 0 < bad_inputs < len(samples)):
        text = f"The batch itself is not finite, in {name_some(inputs)}."
        return Nonfinite(what="input", module=None, text=text)
    if "forward" in faults:
        return faults["forward"]
    if not math.isfinite(metrics["loss"]):
        text = "The loss is not finite, though in compute_loss each module's output is."
        return Nonfinite(what="loss", module=None, text=text)
    if "backward" in faults:
        return faults["backward"]
    if not math.isfinite(metrics["grad_norm"]):
        name = max(layers, key=_gradient_size)["name"] if layers else None
        text = f"The gradient's norm is not finite. Its largest part is that of module {name}."
        return Nonfinite(what="gradient", module=name, text=text)
    names = retrainer.overflows[step]
    text = f"After the step, these are not finite: {name_some(names)}."
    return Nonfinite(what="update", module=names[0].rpartition(".")[0], text=text)


def _compare_with_log(run: StoredRun, retrainer: Retrainer, step: int, *, is_finite: bool) -> Row:
    """Return the report's "logged_figures". Its "met" is None if there is nothing to compare."""
    replayed = _repeatable_metrics(retrainer.history)
    misses = []
    compared = 0
    is_exact = True
    for (at, name), then in _repeatable_metrics(run.history).items():
        now = replayed.get((at, name))
        if now is None:
            continue
        compared += 1
        is_exact &= then == now
        if not math.isclose(then, now, rel_tol=1e-5, abs_tol=1e-9):
            misses.append(f"at step {at} the run logged {name} {then}, and the replay has {now}")
    if step == run.diverged_at and is_finite:
        misses.append(f"the run's step {step} was not finite, and the replay's is")
    has_continued = any(row["step"] >= step for row in [run.record, *run.history])
    if retrainer.ending["error"] and run.status != "failed" and has_continued:
        misses.append("the replay fails where the run continued")

    met = not misses if misses or compared or step == run.diverged_at else None
    is_exact &= bool(met)
    if misses:
        text = f"The replay does NOT match the run: {misses[0]}. So this is not the run's own step."
    elif compared:
        precision = "exactly" if is_exact else "to five digits"
        text = f"The replay and the run's log agree {precision}, in all {compared} values."
    else:
        text = "The run has logged no metrics of these steps to compare with."
    if met and step == run.diverged_at:
        text += " As in the run, the step is not finite."
    if changes := _changes_since(run, read_record(retrainer.folder / "run"), run.launch_of(step)):
        text += f" Changed since the run: {name_some(changes)}."
    elif misses:
        text += " Look for changed data or hardware, or on a GPU, at train.deterministic."
    return {"met": met, "exact": is_exact, "compared": compared, "text": text}


def _repeatable_metrics(history: list[Row]) -> dict[tuple[int, str], float]:
    """Return the logged values that a replay must repeat, by their step and name.

    Times never repeat, and what a hook logs need not. A null stands for NaN or infinity.
    """
    return {
        (row["step"], name): math.inf if value is None else value
        for row in history
        for name, value in row.items()
        if name.partition("/")[0] in ("lr", "train", "train_epoch", "val")
    }


def _changes_since(run: StoredRun, replayed: Row, launch: Launch) -> list[str]:
    """Return what differs between the launch and the replay, whose summary is `replayed`."""
    changes = []
    script = replayed["code"].get(SCRIPT)
    if launch["code"].get(SCRIPT, script) != script:
        changes.append("the script")
    for key, value in run.record["settings"].items():
        if is_of_the_data(key) and replayed["settings"].get(key, value) != value:
            changes.append(f"the {key}")
    if run.processes(launch) != launch["processes"]:
        changes.append("the number of processes")
    return changes


def _resume_command(run: StoredRun, retrainer: Retrainer, step: int, kept: Path) -> str:
    """Return the command that resumes the run and skips this step. Its inputs go to `kept`.

    A run that has stopped continues in its own folder, if that has a checkpoint to start from.
    Any other is forked, so that a live, a finished or a read-only run stays as it is.
    """
    launch = run.launch_of(step)
    folder = run.folder.resolve()
    directory = Path(str(launch["directory"])).resolve()

    def as_word(path: Path) -> str:
        path = path.resolve()
        relative = str(path).removeprefix(f"{directory}{os.sep}")
        # Some names would not be read as paths, such as null, 1e3, ~a and --a.
        return relative if re.match(r"(?i)(?!null$|true$|false$)[a-z]", relative) else str(path)

    # The file gives the new run its name. A received run's may be a path, so only its end counts.
    config = kept / Path(f"{run.record.get('name') or 'run'}.yaml").name
    write_file(config, launch["config"].encode())
    skipped = ",".join(map(str, sorted({step, *_skipped_steps(launch, run.launches[-1])})))
    words = [as_word(Path(str(launch["script"]))), "--config", as_word(config)]
    words += ["--train.skip_steps", skipped, *run.layout_options(launch)]
    module, recipe = launch.get("files", {}).get(RECIPE, ["", "."])
    if not (directory / recipe).exists():  # The project is gone, so it takes the run's copy.
        words += ["--recipe", escape(run.project_of(launch).modules[module][0])]

    own = store.by_step(run.folder / "checkpoints")
    usable = [at for at in retrainer.checkpoints if launch["step"] <= at < step]
    usable_own = [at for at in usable if own.get(at) in retrainer.originals]
    has_stopped = run.status in ("failed", "interrupted") and os.access(run.folder, os.W_OK)
    if not has_stopped or (own and not usable_own):
        parent = folder.parent if os.access(folder.parent, os.W_OK) else Path("runs")
        name = f"{folder.name}-skip-{step}"
        for number in count(1):
            folder = parent / (f"{name}-{number}" if number > 1 else name)
            if not is_used(folder):
                break
    words += ["--output_dir", escape(as_word(folder))]
    if has_stopped and usable_own:
        words += ["--resume", escape(as_word(own[max(usable_own)]))]
    elif usable:  # Beside the report, no run can prune it.
        checkpoint = kept / "checkpoints" / store.checkpoint_name(max(usable))
        link_or_copy(retrainer.checkpoints[max(usable)], checkpoint)
        if (run.folder / METRICS).is_file():  # A fork takes its earlier rows from there.
            write_file(kept / METRICS, (run.folder / METRICS).read_bytes())
        words += ["--resume", escape(as_word(checkpoint))]

    processes = run.processes(launch)
    if processes > 1:
        words[:0] = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}"]
    variables = [f"{name}={shlex.quote(value)}" for name, value in launch["environment"].items()]
    command = " ".join([*variables, shlex.join([sys.executable, *words])])
    if directory == Path.cwd():
        return command
    return f"(cd {shlex.quote(str(directory))} && {command})"


def _skipped_steps(*launches: Launch) -> list[int]:
    """Return the steps in these launches' `train.skip_steps`."""
    steps = []
    for launch in launches:
        steps += load_yaml(launch["config"])["train"].get("skip_steps", ())
    return steps


def _whole_batch(parts: list[Row]) -> Row:
    """What has a row for each sample is joined. All else is named after its micro-batch."""
    batch = join([part["columns"] for part in parts])
    for number, part in enumerate(parts):
        for name, value in part["contents"].items():
            if name not in batch:
                batch[f"micro-batch-{number}.{name}" if len(parts) > 1 else name] = value
    return batch


def _worst_first(sample: Row) -> tuple[int, float]:
    if "cause" in sample:
        return CAUSES.index(sample["cause"]), 0
    return len(CAUSES), math.inf if sample["loss"] is None else -sample["loss"]


def _gradient_size(layer: Row) -> float:
    norm = layer["grad_norm"] or 0.0
    return math.inf if math.isnan(norm) else norm


def _print_table(rows: list[Row], keys: list[str]) -> None:
    """Print these keys of the rows, without the columns that are empty."""
    keys = [key for key in keys if any(row.get(key) is not None for row in rows)]
    cells = [[_cell(key, row.get(key)) for key in keys] for row in rows]
    for line in filter(None, format_table([keys, *cells])):
        print(f"  {line}")


def _cell(key: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}" if key == "items" else format_metric(value)
    text = "" if value is None else " ".join(str(value).split())
    return text if len(text) <= 80 or key == "file" else text[:77] + "..."


def _draw_layers(layers: list[Row], title: str, file: Path) -> None:
    """A logarithmic axis has no place for a value that is 0 or not finite, so it gets no dot."""
    labels = {"grad_norm": "gradient norm, before clipping", "update_ratio": "update / weights"}
    names = [layer["name"] for layer in layers]
    every = math.ceil(len(layers) / _LAYERS_LABELLED)
    with drawing(file, 8, 1.1 + 0.16 * len(names) / every) as plot:
        for axes, key in zip(plot.subplots(1, 2, sharey=True), labels, strict=True):
            rows = [row for row, layer in enumerate(layers) if 0 < (layer[key] or 0) < math.inf]
            if values := [layers[row][key] for row in rows]:
                use_log_scale(axes.xaxis)
                axes.set_xlim(min(values) / 10, max(values) * 10)  # So two ticks have labels.
            axes.plot(values, rows, "o", markersize=4)
            axes.set_yticks(range(0, len(names), every), names[::every])
            axes.set(xlabel=labels[key], ylim=(len(names) - 0.5, -0.5))
            axes.grid(color="0.9")
        plot.suptitle(title)
