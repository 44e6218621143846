"""Take a run's folder back to a checkpoint. Whatever is in the way is moved aside."""

from itertools import count
from pathlib import Path

from trainlib.checkpoint.files import beside, fingerprint, to_json, write_file, writing
from trainlib.checkpoint.store import by_step
from trainlib.checkpoint.weights import write_weights
from trainlib.run.best import Best
from trainlib.run.folder import OWN_ENTRIES, RESULTS, read_summary
from trainlib.run.logger import whole_lines
from trainlib.run.resume import Start, stored_facts


def rewind(start: Start, step: int, best: Best) -> Path | None:
    """Returns where things were moved to, if any were: replaced/1, replaced/2, ..."""
    folder, metrics = start.folder, start.folder / "metrics.jsonl"
    aside = next(p for n in count(1) if not (p := folder / "replaced" / str(n)).exists())

    def move(*paths: Path) -> None:
        for path in filter(Path.exists, paths):
            with writing(target := aside / path.relative_to(folder)):
                target.parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)

    def copy(*files: Path) -> None:
        for file in filter(Path.is_file, files):
            write_file(aside / file.name, file.read_bytes())

    history = b""
    if start.checkpoint is not None:
        source = folder if start.is_own else start.checkpoint.resolve().parent.parent
        rows = stored_facts(start.checkpoint)["rows"]
        history = b"".join(whole_lines(source / metrics.name)[:rows])
    if start.checkpoint is None or not start.is_own:
        move(*(folder / name for name in OWN_ENTRIES))
    else:
        summary = read_summary(folder)
        if summary.get("status") == "finished" or start.changes:
            copy(folder / "summary.json", folder / "config.yaml")
        if summary.get("status") == "finished":  # From here on, its results are no longer there.
            write_file(folder / "summary.json", to_json(summary | {"status": "running"}, 2))
        if metrics.is_file() and metrics.stat().st_size > len(history):
            copy(metrics)
        for kind in ("checkpoints", "analysis"):
            move(*(path for at, path in reversed(by_step(folder / kind).items()) if at > step))
        move(*(folder / name for name in RESULTS))
    write_file(metrics, history)

    file = folder / "best.safetensors"  # It may be from after the checkpoint, or missing.
    if best.record is None:
        move(file)
    else:
        write_weights(restored := beside(file, "restored"), best.weights, best.facts)
        if file.is_file() and fingerprint(file) != fingerprint(restored):
            move(file)
        restored.replace(file)
    return aside if aside.exists() else None
