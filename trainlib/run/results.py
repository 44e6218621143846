"""The weights that modes eval and predict read, and the files that they write."""

import logging
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from trainlib.checkpoint import store
from trainlib.checkpoint.files import WriteError, beside, fingerprint, sync, to_json, writing
from trainlib.checkpoint.weight_files import ReadWeights, read_weights, would_write
from trainlib.config.fields import flatten
from trainlib.config.schema import Config
from trainlib.distributed.collectives import on_each, on_main
from trainlib.errors import RunError, UserError, name_some
from trainlib.recipe.recipe import Recipe
from trainlib.report.console import figures
from trainlib.run.best import host_copy
from trainlib.run.folder import numbered, runs_named, scores
from trainlib.run.identity import Identity
from trainlib.run.summary import read_record, weight_faults

log = logging.getLogger("trainlib")

_FACTS = ("info", "progress", "changes")
_FILES = {"best": "best.safetensors", "last": "model.safetensors"}


def _refuse_other_settings(cfg: Config, folder: Path, weights: Path) -> None:
    """Another seed, for one, can put training samples in `val`.

    What was typed is meant, and so is what another config than the run's sets or leaves out.
    """
    run = folder if weights.is_relative_to(folder) else weights.parent
    record, identity = read_record(run), Identity.of(cfg, {}, {})
    before, now, meant = record.get("settings", {}), identity.settings, [*cfg.source.as_typed]
    if record.get("name") != cfg.source.name:
        meant += [*(cfg.source.origins.keys() & now.keys()), *(before.keys() - now.keys())]
    changes = [
        change
        for key, change in (identity.differences(record) if before else {}).items()
        if key.partition(".")[0] in ("seed", "data_seed", "data", "model", "loss")
        and not any(f"{key}.".startswith(f"{each}.") for each in meant)
    ]
    if changes:
        raise UserError(
            f"These weights were trained with other settings: {name_some(changes)}. To use those, "
            f"pass --output_dir {run}, and no --config or --recipe. To use others, type them."
        )


def give_facts(recipe: Recipe, facts: Mapping[str, Any]) -> None:
    """Those that were stored with the weights, before the recipe builds anything for them."""
    recipe.info.update(facts.get("info", {}))
    vars(recipe.progress).update(facts.get("progress", {}))
    recipe.stored_changes = facts.get("changes", [])


class Results:
    """Reads the weights for the modes eval and predict, and writes those modes' files.

    Args:
        cfg: The settings. `output_dir` and `eval.weights` choose the weights.
        recipe: It gets the `info` and the `progress` that were stored with the weights.

    Attributes:
        folder: The run's folder, to which the files go.
        weights: The chosen weights, to pass to `load_weights`.
    """

    def __init__(self, cfg: Config, recipe: Recipe) -> None:
        newest = next(iter(runs_named(cfg.source.name).values()), numbered(cfg.source.name, 1))
        self.folder = Path(cfg.output_dir).expanduser() if cfg.output_dir else newest
        self._cfg, self._split = cfg, re.sub(r"[^\w.-]", "_", cfg.eval.split)
        while len(steps := set(on_each(self._read_weights))) > 1:
            pass  # A live run has replaced them between the processes' reads.
        (self._step,) = steps
        _refuse_other_settings(cfg, self.folder, self.weights)
        give_facts(recipe, self.weights.facts)
        if cfg.mode == "predict":
            is_read_only = self.folder.is_dir() and not os.access(self.folder, os.W_OK)
            home = Path() if is_read_only else self.folder
            recipe.predict_context["predictions_folder"] = home / f"predictions-{self._split}"

    def _read_weights(self) -> int | None:
        self.weights = choose_weights(self.folder, self._cfg.eval.weights)
        # Out of the file, which a live run may replace, and NFS would then take from under us.
        self.weights.state = host_copy(self.weights.state or {})
        step: int | None = self.weights.facts.get("progress", {}).get("step")
        return step

    def write_metrics(self, metrics: Mapping[str, float]) -> dict[str, Any]:
        """Write `eval-<split>.json`, and return what it holds.

        That is the "weights", their "step", the "metrics", and any "settings" that were typed.

        Args:
            metrics: What `evaluate` returned.
        """
        named = {f"{self._split}/{name}": value for name, value in metrics.items()}
        log.info(figures(named))
        content: dict[str, Any] = {"weights": str(self.weights), "step": self._step}
        content["metrics"] = named
        typed = self._cfg.source.as_typed  # Such as other data, which the file's name cannot tell.
        settings = {key: text for key, text in typed.items() if key not in ("mode", "output_dir")}
        if settings:
            content["settings"] = settings
        file = self.folder / f"eval-{self._split}.json"

        def write() -> Path:
            return self._write(file, [to_json(content, 2)], may_replace=file in scores(self.folder))

        try:
            log.info(f"Written to {on_main(write)}")
        except WriteError as error:
            log.warning(f"{error} The figures are not stored.")
        return content

    def write_predictions(self, outputs: Mapping[Any, Any]) -> dict[str, Any]:
        """Write `predictions-<split>.jsonl`, and return the "weights", "step" and "file".

        Args:
            outputs: What `predict` returned. Each sample becomes a line.
        """
        name, keys = f"predictions-{self._split}.jsonl", [str(key) for key in outputs]

        def rows() -> Iterable[bytes]:
            for values in zip(*outputs.values(), strict=True):
                yield to_json(dict(zip(keys, values, strict=True)))

        try:
            file = on_main(lambda: self._write(self.folder / name, rows()))
        except WriteError as error:
            log.info(f"{error} Trying the current folder.")
            file = on_main(lambda: self._write(Path(name), rows(), may_replace=False))
        log.info(f"{len(next(iter(outputs.values()), ())):,} predictions written to {file}")
        return {"weights": str(self.weights), "step": self._step, "file": str(file)}

    def _write(self, file: Path, lines: Iterable[bytes], *, may_replace: bool = True) -> Path:
        """To the file or, if that must stay, to the first free one of NAME-2, NAME-3, ..."""
        own = beside(file, uuid.uuid4().hex)  # Another command may be writing beside this one.
        with writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            try:
                with own.open("wb") as stream:
                    stream.writelines(lines)
                sync(own)
                if may_replace and self._is_outdated(file):
                    file.unlink(missing_ok=True)
                for number in count(1):
                    target = file.with_stem(f"{file.stem}-{number}") if number > 1 else file
                    with suppress(FileExistsError):
                        target.touch(exist_ok=False)
                        return own.replace(target)
            finally:
                with suppress(OSError):
                    own.unlink(missing_ok=True)
        raise AssertionError

    def _is_outdated(self, file: Path) -> bool:
        """It is not if this command reads it, or if another has written it in the meantime."""
        texts = [value for value in flatten(self._cfg.data).values() if isinstance(value, str)]
        is_read = os.path.realpath(file) in map(os.path.realpath, texts)
        with suppress(FileNotFoundError):
            return not is_read and file.stat().st_ctime < self._cfg.source.began
        return False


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
        f"{fault} No checkpoint has these very weights. Run the training command again: it makes "
        "them anew from its last checkpoint, if it has one."
    )
