"""Take a run's folder back to where the run starts. Whatever is in the way is moved aside."""

import logging
from contextlib import suppress
from pathlib import Path

from trainlib.checkpoint.files import beside, fingerprint, to_json, write_file, writing
from trainlib.checkpoint.weights import read_weights, write_weights
from trainlib.config.run_config import CONFIG_NAMES, is_as_written
from trainlib.errors import UserError
from trainlib.run.aside import Aside, after_step, everything_of_a_run, final_results, scores
from trainlib.run.best import Best
from trainlib.run.history import METRICS, lines_until
from trainlib.run.resume import Start, stored_facts
from trainlib.run.summary import read_summary

log = logging.getLogger("trainlib")


def rewind(start: Start, step: int, best: Best, config: Path | None, aside: Aside) -> None:
    """`config` is the file that the resolved config is about to be written to."""
    folder, history = start.folder, _history(start, step)
    if config is not None and not is_as_written(config):
        aside.copy(config)
    if start.checkpoint is None or not start.is_own:
        aside.copy(*_own_configs(folder))
        aside.move(*everything_of_a_run(folder))
    else:
        _rewind_own(start, step, history, aside)
    write_file(folder / METRICS, history)
    restore_best(folder / "best.safetensors", best, aside)


def _own_configs(folder: Path) -> list[Path]:
    return [folder / name for name in CONFIG_NAMES if is_as_written(folder / name)]


def _history(start: Start, step: int) -> bytes:
    if start.checkpoint is None:
        return b""
    source = start.folder if start.is_own else start.checkpoint.absolute().parent.parent
    if not (source / METRICS).exists() and not start.is_own:  # It may be named through a link.
        source = start.checkpoint.resolve().parent.parent
    facts = stored_facts(start.checkpoint)
    lines = lines_until(source, step, facts)
    if start.is_own and (lost := facts["rows"] - len(lines)) > 0:
        log.warning(f"{source / METRICS} has lost {lost} of its rows. The training needs none.")
    return b"".join(lines)


def _rewind_own(start: Start, step: int, history: bytes, aside: Aside) -> None:
    folder, summary = start.folder, read_summary(start.folder)
    was_finished, later = summary.get("status") == "finished", after_step(folder, step)
    if not summary:
        aside.move(folder / "summary.json")
    if was_finished or start.changes:
        aside.copy(folder / "summary.json", *_own_configs(folder))
    if was_finished:  # From here on, its results are no longer there.
        write_file(folder / "summary.json", to_json(summary | {"status": "running"}, 2))
    if (folder / METRICS).is_file() and (folder / METRICS).read_bytes() != history:
        aside.copy(folder / METRICS)
    if not start.mends:  # Otherwise the same weights come back, and their scores hold.
        aside.move(*scores(folder))
    aside.move(*later, *final_results(folder))


def is_intact(file: Path, best: Best) -> bool:
    with suppress(UserError):
        weights = read_weights(file)
        return not weights.fault and weights.facts.get("progress") == best.facts["progress"]
    return False


def restore_best(file: Path, best: Best, aside: Aside) -> None:
    """The file may be from after the checkpoint, damaged or missing."""
    if best.record is None:
        return aside.move(file)
    write_weights(restored := beside(file, "restored"), best.weights, best.facts)
    if file.is_file() and fingerprint(file) != fingerprint(restored):
        aside.move(file)
    with writing(file):
        restored.replace(file)
