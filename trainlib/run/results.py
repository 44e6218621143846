"""The files that the modes eval, predict and export write. No earlier one is lost."""

import json
import logging
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor, nn, strided

from trainlib.checkpoint.files import (
    WriteError,
    beside,
    remove,
    sync,
    to_json,
    writing,
)
from trainlib.checkpoint.writer import host_copy
from trainlib.config.environment import without_secrets
from trainlib.config.schema import LOSS_SETTINGS, SCORE_SETTINGS, Config
from trainlib.data.attributes import digest
from trainlib.data.hashing import hash_files
from trainlib.distributed.collectives import on_each, on_main
from trainlib.distributed.fsdp import gather_state
from trainlib.distributed.processes import is_main
from trainlib.distributed.unwrapping import plain_state_dict
from trainlib.errors import UserError, name_some
from trainlib.recipe.outputs import RecipeOutputs
from trainlib.recipe.recipe import Recipe
from trainlib.report.console import format_metrics
from trainlib.run.as_trained import prepare_recipe
from trainlib.run.backup import Backup
from trainlib.run.choosing import output_folder, run_of_the_weights
from trainlib.run.eval_checks import EvalChecks
from trainlib.run.identity import Identity
from trainlib.run.run_weights import choose_weights
from trainlib.run.summary import read_record

log = logging.getLogger("trainlib")

_PLAIN_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=Tensor.tolist)


class Results:
    """Reads the weights for the modes eval, predict and export, and writes those modes' files.

    Args:
        cfg: The settings. `output_dir` and `eval.weights` choose the weights.
        recipe: It gets the `info` and the `progress` that were stored with the weights.
        exports: Whether the script calls `write_export`. If not, mode export is an error.

    Attributes:
        folder: The run's folder, to which the files go.
        weights: The chosen weights, to pass to `load_weights`.
    """

    def __init__(self, cfg: Config, recipe: Recipe, *, exports: bool = False) -> None:
        if cfg.mode == "export" and not exports:
            raise UserError(
                "This script has no --mode export. Copy the functions `export` and `main` into it "
                "from a current train.py, which `trainlib new FOLDER` writes."
            )
        self.folder = output_folder(cfg)
        self._cfg = cfg
        self._recipe = recipe
        self._split = re.sub(r"[^\w.-]", "_", cfg.eval.split)  # For file names.
        run = run_of_the_weights(cfg) or self.folder
        self._record = read_record(run)
        self._checks = EvalChecks(cfg, recipe, run)
        for _ in range(20):  # A live run may replace them between the processes' reads.
            if len(set(on_each(self._read_weights))) == 1:
                break
        else:
            raise UserError(f"The processes find different weights at {self.weights}. Share it.")
        self._refuse_other_settings()
        prepare_recipe(cfg, recipe, self.weights.facts)
        if "recipe" in cfg.source.as_typed:
            for change in Identity.of(cfg, {}, recipe.code).changed_code(self._record).values():
                log.warning(f"These weights were trained with another version of {change}.")
        recipe.state.run = run
        if exports:
            recipe.require("export")
            try:
                recipe.build_data()  # It may fill a variable that `export` reads, as a vocabulary.
            except (UserError, OSError) as error:
                log.warning(f"Exporting without the data, which cannot be read: {error}")
        recipe.check_data = self._checks.check_data
        recipe.check_stream = self._checks.check_stream
        if cfg.mode == "predict":
            self._file = on_main(self._reserve_predictions)
            recipe.predict_context["predictions_folder"] = self._file.with_suffix("")

    def _read_weights(self) -> tuple[int | None, str | None]:
        """Read the weights into `self.weights`, and return their step and checksum."""
        self.weights = choose_weights(self.folder, self._cfg.eval.weights)
        # They are mapped from a file that a live run may replace, which on NFS would break them.
        self.weights.state = host_copy(self.weights.state)
        self._step: int | None = self.weights.facts.get("progress", {}).get("step")
        return self._step, self.weights.facts.get("checksum")

    def _refuse_other_settings(self) -> None:
        """Raise if a setting that affects the score differs from the run's, and was not typed.

        That can happen in two ways. The value comes from an environment variable, which makes it
        one of the `secrets`. Or the run has lost its config, so that nothing was inherited.
        """
        source = self._cfg.source
        secrets = {".".join(map(str, keys)) for keys in source.secrets}
        differences = Identity.of(self._cfg, {}).differences(self._record) if self._record else {}
        sections = LOSS_SETTINGS if self._cfg.mode == "export" else SCORE_SETTINGS
        changes = []
        for key, change in differences.items():
            section = key.partition(".")[0]
            # A `data` value from the environment may differ: the samples themselves are compared.
            matters = section != "data" if key in secrets else not source.inherited
            if matters and section in sections and not source.is_typed(key):
                changes.append(change)
        if changes:
            raise UserError(
                f"These weights were trained with other settings: {name_some(changes)}. Give the "
                "run's own values. To use others, type them."
            )

    def _describe(self) -> dict[str, Any]:
        """Return the weights, settings, data and code that a result is made from."""
        cfg = self._cfg
        settings = without_secrets(cfg)
        made_from = {key: settings[key] for key in SCORE_SETTINGS}
        made_from |= {"split": cfg.eval.split, "max_samples": cfg.eval.max_samples}
        made_from |= self._checks.split_info
        made_from["fingerprint"] = digest(self._checks.fingerprint.to_text())[:16]
        made_from["code"] = digest(sorted(self._recipe.code.digests.items()))[:16]
        made_from["weights"] = self.weights.facts.get("checksum") or str(self.weights.resolve())
        content = {"weights": str(self.weights), "step": self._step, "made_from": made_from}
        typed = {k: v for k, v in cfg.source.as_typed.items() if k not in ("mode", "output_dir")}
        return content | ({"settings": typed} if typed else {})

    def write_metrics(self, metrics: Mapping[str, float]) -> dict[str, Any]:
        """Write `eval-<split>.json`, or the next free name, and return what it holds.

        That is the "weights", their "step", the "metrics", what those are "made_from", and any
        "settings" that were typed. The result also has the "file", if one could be written.

        Args:
            metrics: What `evaluate` returned.
        """
        named = {f"{self._split}/{name}": value for name, value in metrics.items()}
        self._checks.check_loss(metrics.get("loss"), self.weights)
        _show_result(format_metrics(named))
        content = self._describe() | {"metrics": named}

        def write() -> Path:
            """Return the first name that holds this result already, or is free to take it."""
            return next(
                file
                for file in _numbered_names(self.folder / f"eval-{self._split}.json")
                if _holds_same_result(file, content) or _write_new_file(file, [to_json(content, 2)])
            )

        try:
            file = on_main(write)
        except WriteError as error:
            log.warning(f"{error} The metrics are not stored.")
            return content
        _show_result(f"Written to {file}")
        return content | {"file": str(file)}

    def _reserve_predictions(self) -> Path:
        """Lock and return the first unused name for the predictions, so that no other takes it."""
        for folder in (self.folder, self._cfg.source.directory):  # The run may be read-only.
            for file in _numbered_names(folder / f"predictions-{self._split}.jsonl"):
                if any(os.path.lexists(file.with_suffix(end)) for end in (".jsonl", ".json", "")):
                    continue
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    self._lock = FileLock(beside(file, "lock"), blocking=False)
                    self._lock.acquire()
                    return file
                except Timeout:
                    continue
                except OSError as error:
                    log.info(f"Cannot write to {folder}: {error.strerror}.")
                    break
        raise UserError("There is no folder to write the predictions to. Run this in another.")

    def write_predictions(self, outputs: Mapping[Any, Any]) -> dict[str, Any]:
        """Write `predictions-<split>.jsonl`, or the next free name, and beside it a .json file
        that says what they are made from. Return the "weights", "step" and "file".

        Args:
            outputs: What `predict` returned. Each sample becomes a line.
        """
        keys = [str(key) for key in outputs]
        content = self._describe()
        reserved = self._file

        def write() -> Path:
            """Write the reserved file, and drop it again if an earlier one has the same result."""
            rows = zip(*map(_cells, outputs.values()), strict=True)
            _write_new_file(reserved, (_as_line(dict(zip(keys, row, strict=True))) for row in rows))
            for file in _numbered_names(reserved.with_name(f"predictions-{self._split}.jsonl")):
                if file == reserved:  # No earlier one was the same.
                    _write_new_file(reserved.with_suffix(".json"), [to_json(content, 2)])
                    break
                if _holds_same_result(file.with_suffix(".json"), content) and (
                    _hash_predictions(file) == _hash_predictions(reserved)
                ):
                    remove(reserved)
                    remove(reserved.with_suffix(""))  # The recipe's `predictions_folder`.
                    break
            remove(beside(reserved, "lock"))
            self._lock.release()
            return file

        file = on_main(write)
        _show_result(f"{len(next(iter(outputs.values()), ())):,} predictions written to {file}")
        return {"weights": str(self.weights), "step": self._step, "file": str(file)}

    def write_export(self, model: nn.Module) -> dict[str, Any]:
        """Fill `export/` through the recipe's `export`. Return the "weights", "step" and "folder".

        An earlier export is moved to `replaced/`, once the new one is complete.

        Args:
            model: The plain model, with the weights loaded.
        """
        folder = self.folder / "export"
        outputs = RecipeOutputs(self._recipe, self._cfg.seed, self._recipe.accelerator.device)
        state = gather_state(plain_state_dict(model))

        def write() -> None:
            own = beside(folder, uuid.uuid4().hex)  # A live run may be exporting too.
            outputs.export(own, model, state, {})
            backup = Backup(self.folder)
            backup.move(folder)
            backup.report()
            own.rename(folder)

        on_main(write)
        _show_result(f"Exported {self.weights} to {folder}")
        return {"weights": str(self.weights), "step": self._step, "folder": str(folder)}


def _show_result(text: str) -> None:
    """Show a line at any `log.level`, since it is what the command was run for."""
    if is_main():
        log.handle(log.makeRecord(log.name, logging.INFO, "", 0, text, (), None))


def _cells(column: Iterable[Any]) -> Iterator[Any]:
    """Yield a column's values. A tensor's become Python's own, many rows at a time."""
    if isinstance(column, Tensor) and column.layout == strided:
        rows_at_once = 2**16 // (column.shape[1:].numel() + 1) + 1
        for part in column.split(rows_at_once):
            yield from part.tolist()
    else:
        yield from column


def _as_line(row: dict[str, Any]) -> bytes:
    """Return `to_json(row)`. Most rows need only one of the three passes that it makes."""
    try:
        text = _PLAIN_JSON.encode(row)
    except (TypeError, ValueError):  # An object that json does not know, or NaN.
        return to_json(row)
    return f"{text}\n".encode() if text.isprintable() else to_json(row)


def _numbered_names(file: Path) -> Iterator[Path]:
    """Yield a.json, a-2.json, a-3.json and so on."""
    yield file
    for number in count(2):
        yield file.with_stem(f"{file.stem}-{number}")


def _holds_same_result(file: Path, content: dict[str, Any]) -> bool:
    """Return whether the file describes a result of the same inputs, with the same metrics."""
    with suppress(OSError, ValueError, AttributeError):
        old = json.loads(file.read_bytes())
        new = json.loads(to_json(content))
        return all(old.get(key) == new.get(key) for key in ("step", "made_from", "metrics"))
    return False


def _hash_predictions(rows: Path) -> str:
    """Return a checksum of a predictions file, and of the recipe's folder of the same name."""
    return hash_files(*filter(Path.exists, [rows, rows.with_suffix("")]))


def _write_new_file(file: Path, lines: Iterable[bytes]) -> bool:
    """Write a file, or return False if it exists. Another command may be trying the same name."""
    if os.path.lexists(file):
        return False
    own = beside(file, uuid.uuid4().hex)
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with own.open("wb") as stream:
                stream.writelines(lines)
            sync(own)
            file.touch(exist_ok=False)
            own.replace(file)
        except FileExistsError:
            return False
        finally:
            with suppress(OSError):
                own.unlink(missing_ok=True)
    return True
