"""A run's weights files: write the final ones, and choose and verify those to score or load."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torch import nn

from trainlib.checkpoint import store
from trainlib.checkpoint.files import fingerprint, replacing
from trainlib.checkpoint.model_weights import check_finite, keys_that_must_be_finite
from trainlib.checkpoint.weight_files import (
    ReadWeights,
    holds,
    read_safetensors,
    read_weights,
    would_write,
    write_weights,
)
from trainlib.errors import RunError, UserError
from trainlib.run.backup import Backup
from trainlib.run.best import Best, StateDict
from trainlib.run.folder import final_results
from trainlib.run.restore import restore_best
from trainlib.run.summary import Record, read_record

log = logging.getLogger("trainlib")

BEST = "best.safetensors"
LAST = "model.safetensors"
_METADATA: tuple[str, ...] = ("info", "progress", "changes")  # What a run adds to those files.


def write_final_weights(
    run: Path, model: nn.Module, state: StateDict, metadata: Record, best: Best
) -> Record:
    """Write the model's `state` as the last weights, and the best ones in case theirs is lost.

    Returns the size and checksum of each of the run's weights files, for its summary.
    """
    check_finite(state, keys_that_must_be_finite(model))
    backup = Backup(run)
    backup.move(*final_results(run))  # The user may have put such files there since the launch.
    if best.record:
        restore_best(run / BEST, best, backup)
    backup.report()

    files = {BEST: fingerprint(run / BEST)} if (run / BEST).exists() else {}
    if best.facts == metadata and holds(run / BEST, state, metadata):
        # A copy needs no hashing. It is no link, since the user may edit either file.
        with replacing(run / LAST) as scratch:
            shutil.copyfile(run / BEST, scratch)
        return files | {LAST: files[BEST]}
    write_weights(run / LAST, state, metadata)
    return files | {LAST: fingerprint(run / LAST)}


def choose_weights(run: Path, choice: str) -> ReadWeights:
    """Read and verify the weights that `eval.weights` means: "best", "last" or a path."""
    if choice not in ("best", "last"):
        path = Path(choice).expanduser()
        if (path / LAST).is_file():
            path /= LAST
        if path.name in (BEST, LAST) and read_record(path.parent):
            return _read_from_run(path)
        return _read_intact(path)
    record = read_record(run)
    if choice == "best":
        if record.get("best") or (run / BEST).exists():
            return _read_from_run(run / BEST)
        if record or (run / LAST).exists():
            log.info(f"{run} has no best weights: using the last.")
    return _read_from_run(run / LAST)


def _read_intact(path: Path) -> ReadWeights:
    """Read weights, and raise if they fail their checksum."""
    weights = read_weights(path)
    if weights.fault:
        raise RunError(weights.fault)
    return weights


def _read_from_run(file: Path) -> ReadWeights:
    """Read a run's weights file. If it is damaged or not yet written, use the newest checkpoint."""
    run = file.parent
    record = read_record(run)
    is_finished = record.get("status") == "finished"
    expected = record.get("files", {}).get(file.name) if is_finished else None
    fault = expected and store.mismatch(file, expected)
    if not fault and file.exists():
        try:
            if expected:  # Then the whole file has just been hashed.
                return read_safetensors(ReadWeights(file), verify=False)
            weights = _read_intact(file)
            # Format 1 has a checksum only in the summary of a finished run.
            if file.name == BEST and not is_finished and "checksum" not in weights.facts:
                _compare_with_checkpoint(weights)
            return weights
        except (RunError, UserError) as error:
            if not store.by_step(run / "checkpoints"):
                raise
            fault = str(error).rstrip(".")
    if expected:
        return _find_exact_copy(file, expected["sha256"], f"In {run}, {fault}.")
    saved = next(_candidates_in_checkpoint(file), None)
    if saved is None:
        raise UserError(
            f"There are no weights in {run}. Train first, or pass --output_dir RUN "
            "or --eval.weights FILE."
        )
    log.warning(f"{fault or 'The run has not finished'}: using its newest checkpoint.")
    return saved


def _compare_with_checkpoint(weights: ReadWeights) -> None:
    """Raise if the newest checkpoint has the best weights of the same step, with other values."""
    saved = next(_candidates_in_checkpoint(Path(weights)), None)
    if saved is None or saved.facts.get("progress") != weights.facts.get("progress"):
        return
    if not would_write(saved.state, saved.facts, fingerprint(weights)["sha256"]):
        raise RunError(f"{weights} differs from its checkpoint's copy.")


def _candidates_in_checkpoint(file: Path) -> Iterator[ReadWeights]:
    """Yield the states in the newest checkpoint that may be this file's, the likeliest first."""
    checkpoint = store.find_checkpoint(file.parent)
    if checkpoint is None:
        return
    for name in ("best", "ema", "model") if file.name == BEST else ("ema", "model"):
        part = checkpoint / f"{name}.safetensors"
        try:
            if part.exists() and (weights := _read_intact(part)).state:
                yield weights
        except (UserError, RunError):
            if checkpoint.exists():
                raise
        if not checkpoint.exists():  # A live run has pruned it, so there is a newer one.
            yield from _candidates_in_checkpoint(file)
            return


def _find_exact_copy(file: Path, sha256: str, fault: str) -> ReadWeights:
    """Return the state in the newest checkpoint that would give a file with this checksum."""
    with suppress(UserError, RunError):
        for weights in _candidates_in_checkpoint(file):
            metadata = {key: weights.facts[key] for key in _METADATA if key in weights.facts}
            if would_write(weights.state, metadata, sha256):
                log.warning(f"{fault} Using the same weights from {weights.parent}.")
                return weights
    raise RunError(
        f"{fault} No checkpoint has these very weights. Run the training command again, with "
        f"--output_dir {file.parent}: it restores them from its last checkpoint, if it has one."
    )
