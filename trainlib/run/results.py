"""The files that the modes eval and predict write. None of them replaces another."""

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

from trainlib.checkpoint.files import (
    WriteError,
    beside,
    remove,
    sync,
    to_json,
    writing,
)
from trainlib.config.environment import without_secrets
from trainlib.config.schema import OF_THE_RESULT, Config
from trainlib.data.attributes import digest
from trainlib.data.hashing import hash_files
from trainlib.distributed.collectives import on_each, on_main
from trainlib.errors import UserError, name_some
from trainlib.recipe.recipe import Recipe
from trainlib.report.console import figures
from trainlib.run.best import host_copy
from trainlib.run.choosing import output_folder, run_of_the_weights
from trainlib.run.eval_checks import EvalChecks
from trainlib.run.identity import Identity
from trainlib.run.run_weights import choose_weights
from trainlib.run.summary import read_record

log = logging.getLogger("trainlib")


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
        self.folder, self._cfg, self._recipe = output_folder(cfg), cfg, recipe
        self._split = re.sub(r"[^\w.-]", "_", cfg.eval.split)
        run = run_of_the_weights(cfg) or self.folder
        self._record = read_record(run)
        self._checks = EvalChecks(cfg, recipe, run)
        for _ in range(20):  # A live run may replace them between the processes' reads.
            if len(set(on_each(self._read_weights))) == 1:
                break
        else:
            raise UserError(f"The processes find different weights at {self.weights}. Share it.")
        self._refuse_other_settings()
        tell_of_edits(cfg)
        give_facts(recipe, self.weights.facts)
        recipe.check_data = self._checks.check_data
        recipe.check_stream = self._checks.check_stream
        if cfg.mode == "predict":
            self._file = on_main(self._reserve_predictions)
            recipe.predict_context["predictions_folder"] = self._file.with_suffix("")

    def _read_weights(self) -> tuple[int | None, str | None]:
        self.weights = choose_weights(self.folder, self._cfg.eval.weights)
        # Out of the file, which a live run may replace, and NFS would then take from under us.
        self.weights.state = host_copy(self.weights.state or {})
        self._step: int | None = self.weights.facts.get("progress", {}).get("step")
        return self._step, self.weights.facts.get("checksum")

    def _refuse_other_settings(self) -> None:
        """Those that could not be taken from the run, such as a value from the environment."""
        cfg, source = self._cfg, self._cfg.source
        identity = Identity.of(cfg, {})
        secrets = {".".join(map(str, keys)) for keys in source.secrets}
        changes = [
            change
            for key, change in (identity.differences(self._record) if self._record else {}).items()
            if (section := key.partition(".")[0]) in OF_THE_RESULT
            and not source.is_typed(key)
            and (section != "data" if key in secrets else not source.inherited)
        ]
        if changes:
            raise UserError(
                f"These weights were trained with other settings: {name_some(changes)}. Give the "
                "run's own values. To use others, type them."
            )

    def _describe(self) -> dict[str, Any]:
        """What a result is made from."""
        cfg, settings = self._cfg, without_secrets(self._cfg)
        made_from = {key: settings[key] for key in OF_THE_RESULT}
        made_from |= {"split": cfg.eval.split, "max_samples": cfg.eval.max_samples}
        made_from |= self._checks.facts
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
        log.info(figures(named))
        content = self._describe() | {"metrics": named}

        def write() -> Path:
            for file in _numbered(self.folder / f"eval-{self._split}.json"):
                if _says_the_same(file, content) or _create(file, [to_json(content, 2)]):
                    return file
            raise AssertionError

        try:
            log.info(f"Written to {(file := on_main(write))}")
        except WriteError as error:
            log.warning(f"{error} The figures are not stored.")
            return content
        return content | {"file": str(file)}

    def _reserve_predictions(self) -> Path:
        """A name for the rows and the recipe's folder, which no other command takes meanwhile."""
        for folder in (self.folder, self._cfg.source.directory):  # The run may be read-only.
            for file in _numbered(folder / f"predictions-{self._split}.jsonl"):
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
        keys, content, own = [str(key) for key in outputs], self._describe(), self._file

        def write() -> Path:
            rows = zip(*outputs.values(), strict=True)
            _create(own, (to_json(dict(zip(keys, row, strict=True))) for row in rows))
            for file in _numbered(own.with_name(f"predictions-{self._split}.jsonl")):
                if file == own:
                    _create(own.with_suffix(".json"), [to_json(content, 2)])
                    break
                if _says_the_same(file.with_suffix(".json"), content) and _hash(file) == _hash(own):
                    remove(own)  # They repeat an earlier result.
                    remove(own.with_suffix(""))
                    break
            remove(beside(own, "lock"))
            self._lock.release()
            return file

        file = on_main(write)
        log.info(f"{len(next(iter(outputs.values()), ())):,} predictions written to {file}")
        return {"weights": str(self.weights), "step": self._step, "file": str(file)}


def _numbered(file: Path) -> Iterator[Path]:
    yield file
    yield from (file.with_stem(f"{file.stem}-{number}") for number in count(2))


def _says_the_same(file: Path, content: dict[str, Any]) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        old, new = json.loads(file.read_bytes()), json.loads(to_json(content))
        return all(old.get(key) == new.get(key) for key in ("step", "made_from", "metrics"))
    return False


def _hash(rows: Path) -> str:
    return hash_files(*filter(Path.exists, [rows, rows.with_suffix("")]))


def _create(file: Path, lines: Iterable[bytes]) -> bool:
    """Write the file whole, unless it is there. Another command may be writing beside this one."""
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


def give_facts(recipe: Recipe, facts: Mapping[str, Any]) -> None:
    """Those that were stored with the weights, before the recipe builds anything for them."""
    recipe.info.update(facts.get("info", {}))
    vars(recipe.progress).update(facts.get("progress", {}))
    recipe.stored_changes = facts.get("changes", [])


def tell_of_edits(cfg: Config) -> None:
    if edited := name_some(cfg.source.edited):
        log.info(f"Using the run's own copy of the edited {edited}. To use yours, name the recipe.")
    if Path.cwd() != cfg.source.directory:
        log.info(f"The run's own paths start in {Path.cwd()}.")
