"""`trainlib inspect`: verify a run or a checkpoint, and say what it holds. It changes nothing."""

from pathlib import Path

from tqdm import tqdm

from trainlib.checkpoint import store
from trainlib.checkpoint.weight_files import read_weights
from trainlib.errors import UserError
from trainlib.report.console import figure
from trainlib.run.summary import damaged_weights, read_summary


def inspect(path: Path) -> bool:
    """Returns whether all is whole."""
    checkpoints = store.by_step(path / "checkpoints") or store.by_step(path)
    if not checkpoints and store.is_checkpoint(path):
        return _show_checkpoint(path, in_full=True)
    summary = read_summary(path)
    if not checkpoints and not summary:
        cause = "is neither a run's folder nor a checkpoint" if path.exists() else "does not exist"
        raise UserError(f"{path} {cause}.")
    if summary:
        _show("run", f"{path}: {summary['status']} at step {summary['step']}")
        if best := summary["best"]:
            metric = summary["settings"]["eval.metric"].removeprefix("val/")
            _show("best", f"val/{metric} {figure(best['value'])} at step {best['step']}")
    saved = filter(store.is_checkpoint, checkpoints.values())  # Pruning leaves the user's files.
    sound = [_show_checkpoint(folder, in_full=False) for folder in saved]
    faults = damaged_weights(path, summary)
    for file in (path / "best.safetensors", path / "model.safetensors"):
        if file.name in faults or file.exists():
            fault = faults.get(file.name) or _own_fault(file)
            _show("weights", f"DAMAGED: {fault}" if fault else f"{file.name}: whole, {_size(file)}")
            sound.append(not fault)
    if not summary and (path / "summary.json").exists():
        _show("run", "DAMAGED: summary.json is unreadable")
        return False
    return all(sound)


def _own_fault(file: Path) -> str | None:
    try:
        return read_weights(file).fault
    except UserError as error:
        return str(error)


def _show_checkpoint(folder: Path, *, in_full: bool) -> bool:
    try:
        store.verify(folder)
        _describe(folder, in_full=in_full)
    except (store.DamagedCheckpoint, OSError) as error:
        if folder.exists():
            _show("checkpoint", f"DAMAGED: {error}")
            return False
        _show("checkpoint", f"{folder.name}: just replaced by a newer one")
    return True


def _describe(folder: Path, *, in_full: bool) -> None:
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    _show("checkpoint", f"{folder if in_full else folder.name}: whole, {_size(*files)}")
    if in_full:
        facts, names = store.run_facts(folder), store.stored_names(folder)
        if "progress" in names and "step" in (progress := store.read_state(folder, "progress")):
            _show("step", f"{progress['step']} of {progress.get('total_steps') or 'an open end'}")
        if best := facts.get("best"):
            metric = facts["settings"]["eval.metric"].removeprefix("val/")
            _show("best", f"val/{metric} {figure(best['value'])} at step {best['step']}")
        for file in files:
            _show("file", f"{file.name}, {_size(file)}")


def _size(*files: Path) -> str:
    return str(tqdm.format_sizeof(sum(file.stat().st_size for file in files), "B"))


def _show(title: str, text: str) -> None:
    print(f"{title:<12}{text}")
