"""Choose and verify the weights of a stored run."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainlib.checkpoint import store
from trainlib.checkpoint.files import fingerprint
from trainlib.checkpoint.weight_files import ReadWeights, read_weights, would_write
from trainlib.errors import RunError, UserError
from trainlib.run.summary import read_record, weight_faults

log = logging.getLogger("trainlib")

_FACTS = ("info", "progress", "changes")
_FILES = {"best": "best.safetensors", "last": "model.safetensors"}


def choose_weights(folder: Path, choice: str) -> ReadWeights:
    """The verified weights that `eval.weights` means. It writes nothing."""
    if choice not in _FILES:
        path = Path(choice).expanduser()
        if (path / _FILES["last"]).is_file():
            path /= _FILES["last"]
        if path.name in _FILES.values() and read_record(path.parent):
            return _from_run(path.parent, path.name)
        return _intact(read_weights(choice))
    record = read_record(folder)
    if choice == "best" and not record.get("best") and not (folder / _FILES["best"]).exists():
        choice = "last"
        if record or (folder / _FILES["last"]).exists():
            log.info(f"{folder} has no best weights: using the last.")
    return _from_run(folder, _FILES[choice])


def _intact(weights: ReadWeights) -> ReadWeights:
    if weights.fault:
        raise RunError(weights.fault)
    return weights


def _from_run(folder: Path, name: str) -> ReadWeights:
    file, record = folder / name, read_record(folder)
    fault = weight_faults(folder, record, only=name).get(name)
    if fault is None and file.exists():
        try:
            weights = _intact(read_weights(file))
            is_verified = "checksum" in weights.facts or record.get("status") == "finished"
            if not is_verified and name == _FILES["best"]:
                _compare_with_checkpoint(weights)
            return weights
        except (RunError, UserError) as error:
            if not store.by_step(folder / "checkpoints"):
                raise
            fault = str(error).rstrip(".")
    if record.get("status") == "finished" and name in record.get("files", {}):
        return _same_in_checkpoint(file, record["files"][name]["sha256"], f"In {folder}, {fault}.")
    if (saved := next(_in_newest_checkpoint(file), None)) is None:
        raise UserError(
            f"There are no weights in {folder}. Train first, or pass --output_dir RUN "
            "or --eval.weights FILE."
        )
    log.warning(f"{fault or 'The run has not finished'}: using its newest checkpoint.")
    return saved


def _compare_with_checkpoint(weights: ReadWeights) -> None:
    """The first release kept no checksum of its weights until the run had finished."""
    saved = next(_in_newest_checkpoint(Path(weights)), None)
    if saved is None or saved.facts.get("progress") != weights.facts.get("progress"):
        return
    if not would_write(saved.state or {}, saved.facts, fingerprint(weights)["sha256"]):
        raise RunError(f"{weights} differs from its checkpoint's copy.")


def _in_newest_checkpoint(file: Path) -> Iterator[ReadWeights]:
    """The states that this file is written from, the likeliest first."""
    if (checkpoint := store.find_checkpoint(file.parent)) is None:
        return
    for name in ("best", "ema", "model") if file.name == _FILES["best"] else ("ema", "model"):
        try:
            part = checkpoint / f"{name}.safetensors"
            if part.exists() and (weights := _intact(read_weights(part))).state:
                yield weights
        except (UserError, RunError):
            if checkpoint.exists():
                raise
        if not checkpoint.exists():  # A live run has pruned it, so there is a newer one.
            yield from _in_newest_checkpoint(file)
            return


def _same_in_checkpoint(file: Path, sha256: str, fault: str) -> ReadWeights:
    """Only a state that gives the very same file again will do."""
    with suppress(UserError, RunError):
        for weights in _in_newest_checkpoint(file):
            facts = {key: weights.facts[key] for key in _FACTS if key in weights.facts}
            if would_write(weights.state or {}, facts, sha256):
                log.warning(f"{fault} Using the same weights from {weights.parent}.")
                return weights
    raise RunError(
        f"{fault} No checkpoint has these very weights. Run the training command again, with "
        f"--output_dir {file.parent}: it restores them from its last checkpoint, if it has one."
    )
