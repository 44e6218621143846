"""`trainlib inspect`: verify a run or a checkpoint, and say what it holds. It changes nothing."""

from pathlib import Path
from typing import Any

from tqdm import tqdm

from trainlib.checkpoint import store
from trainlib.checkpoint.weight_files import read_weights
from trainlib.errors import UserError
from trainlib.report.console import format_metric
from trainlib.run.summary import damaged_weights, read_summary


def inspect(path: Path) -> bool:
    """Print what the run or the checkpoint holds, and return whether all its files are intact."""
    checkpoints = store.by_step(path / "checkpoints") or store.by_step(path)
    if not checkpoints and store.is_checkpoint(path):
        return _show_checkpoint(path, in_full=True)
    summary = read_summary(path)
    if not checkpoints and not summary:
        cause = "is neither a run's folder nor a checkpoint" if path.exists() else "does not exist"
        raise UserError(f"{path} {cause}.")
    if summary:
        _show("run", f"{path}: {summary['status']} at step {summary['step']}")
        _show_best(summary)
    is_intact = True
    # Pruning leaves a step's folder behind if the user has put files there.
    for folder in filter(store.is_checkpoint, checkpoints.values()):
        is_intact &= _show_checkpoint(folder, in_full=False)
    faults = damaged_weights(path, summary)
    for name in ("best.safetensors", "model.safetensors"):
        if name in faults or (path / name).exists():
            is_intact &= _show_weights(path / name, faults.get(name))
    if not summary and (path / "summary.json").exists():
        _show("run", "DAMAGED: summary.json is unreadable")
        return False
    return is_intact


def _show_weights(file: Path, fault: str | None) -> bool:
    """Print whether a weights file is intact, and return that. `fault` is one already known."""
    try:
        fault = fault or read_weights(file).fault
    except UserError as error:
        fault = str(error)
    _show("weights", f"DAMAGED: {fault}" if fault else f"{file.name}: intact, {_size(file)}")
    return not fault


def _show_checkpoint(folder: Path, *, in_full: bool) -> bool:
    """Print whether a checkpoint is intact, and return that. A live run may prune it meanwhile."""
    try:
        store.verify(folder)
        files = sorted(filter(Path.is_file, folder.rglob("*")))
        _show("checkpoint", f"{folder if in_full else folder.name}: intact, {_size(*files)}")
        if in_full:
            _show_contents(folder, files)
    except (store.DamagedCheckpoint, OSError) as error:
        if folder.exists():
            _show("checkpoint", f"DAMAGED: {error}")
            return False
        _show("checkpoint", f"{folder.name}: just replaced by a newer one")
    return True


def _show_contents(checkpoint: Path, files: list[Path]) -> None:
    """Print a checkpoint's step, its run's best result so far, and its files."""
    if "progress" in store.stored_names(checkpoint):
        progress = store.read_state(checkpoint, "progress")
        if "step" in progress:
            total = progress.get("total_steps") or "an unknown total"
            _show("step", f"{progress['step']} of {total}")
    _show_best(store.run_metadata(checkpoint))
    for file in files:
        _show("file", f"{file.name}, {_size(file)}")


def _show_best(record: dict[str, Any]) -> None:
    """Print the best result in a run's summary or a checkpoint's metadata, if there is one."""
    if best := record.get("best"):
        metric = record["settings"]["eval.metric"].removeprefix("val/")
        _show("best", f"val/{metric} {format_metric(best['value'])} at step {best['step']}")


def _size(*files: Path) -> str:
    return str(tqdm.format_sizeof(sum(file.stat().st_size for file in files), "B"))


def _show(title: str, text: str) -> None:
    print(f"{title:<12}{text}")
