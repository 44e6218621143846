"""The folder of a run that is training: its lock, its start, its logs and its summary."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from trainlib.checkpoint.files import to_json, write_file, writing
from trainlib.checkpoint.store import FORMAT_VERSION
from trainlib.config.environment import without_secrets
from trainlib.config.fields import flatten, show, to_yaml
from trainlib.config.run_config import as_file, place_for_config
from trainlib.config.schema import Config
from trainlib.distributed.collectives import on_main
from trainlib.errors import naming_lines
from trainlib.recipe.recipe import Recipe
from trainlib.report import console
from trainlib.report.logger import Logger
from trainlib.report.trackers import find_trackers
from trainlib.run.backup import Backup
from trainlib.run.best import Best
from trainlib.run.choosing import lock_chosen_folder
from trainlib.run.identity import Identity
from trainlib.run.lock import check_folder_is_shared
from trainlib.run.restore import rewind_folder
from trainlib.run.resume import Start, decide_start
from trainlib.run.stored_code import store_code
from trainlib.run.summary import Record, current_job, list_launches, provenance, read_record

log = logging.getLogger("trainlib")


class RunFolder:
    """Locks the folder that a command means, and writes the run's logs and summary there.

    Call `lock` on all processes, and the other methods on process 0. Nothing is written before
    `open`. Closing `closing` ends the logs and releases the lock.

    Attributes:
        start: Where the run starts, once the folder is locked.
        path: The folder, once it is locked.
        logger: Writes the metrics. It is None before `open`, and on the other processes.
        final_status: What the trackers are told when they are closed.
    """

    def __init__(self, cfg: Config, recipe: Recipe, identity: Identity, best: Best) -> None:
        self._cfg = cfg
        self._recipe = recipe
        self._identity = identity
        self._best = best
        with naming_lines(cfg.source.origins):
            self._trackers = find_trackers(cfg.log.trackers)
        self.closing = ExitStack()
        self.logger: Logger | None = None
        self.final_status = "finished"
        self._provenance: Record = {}
        self._lineage: Record = {}

    def lock(self) -> None:
        """Choose and lock the folder, and decide which checkpoint to start from."""

        def lock_and_decide() -> Start:
            path, lock = lock_chosen_folder(self._cfg, self._identity)
            self.closing.callback(lock.release)
            return decide_start(self._cfg, self._identity, path, exports=bool(self._recipe.export))

        self.start = on_main(lock_and_decide)
        self.path = self.start.folder
        check_folder_is_shared(self.path)
        self._cfg.checkpoint.keep = self._identity.settings["checkpoint.keep"] = self.start.keep
        for warning in self.start.warnings:
            log.warning(warning)

    def open(self, accelerator: Accelerator) -> None:
        """Back up what is in the way, write the code, config and summary, and start the logs."""
        step = self._recipe.progress.step
        source = self._cfg.source
        previous = read_record(self.path)
        continued = previous if self.start.resumes_in_place else {}
        config_file = place_for_config(self.path, source.files)
        code_files = self._recipe.code.to_store()
        backup = Backup(self.path)
        store_code(self.path, code_files, backup, replaces_a_run=bool(previous and not continued))
        rewind_folder(self.start, step, self._best, config_file, backup)

        config = self._resolved_config()
        self._provenance = provenance(source)
        self._lineage = {
            "format_version": FORMAT_VERSION,
            "name": continued.get("name", source.name),  # Also if resumed from its config.yaml.
            "job": current_job(),
            "folder": str(self.path.resolve()),
            "origin": self.start.origin,
            "trackers": self.start.tracker_ids,
            "settings": self._identity.settings,
            "keep_was_typed": self.start.keep_was_typed,
            "code": self._recipe.code.digests,
            "config_files": continued.get("config_files", {}) | source.contents,
            "launches": list_launches(
                self.start.checkpoint, config, source, self._recipe, code_files
            ),
        }
        self.write_summary("running")
        if config_file is not None:
            write_file(config_file, as_file(config))

        log_file = self.path / "train.log"
        backup.move(*filter(Path.is_symlink, [log_file, self.path / "profile.json"]))
        with writing(log_file):
            self.closing.enter_context(console.copying_console_to(log_file))
        console.log_details(f"{self._provenance['command']}\n{to_yaml(config)}")
        backup.report()
        if self.start.checkpoint is not None:
            log.info(f"Resuming at step {step}, from {self.start.checkpoint}.")
        self._start_logger(accelerator, config)

    def _start_logger(self, accelerator: Accelerator, config: dict[str, Any]) -> None:
        """Open metrics.jsonl, TensorBoard and the trackers."""
        step = self._recipe.progress.step
        self.logger = logger = Logger(self.path, from_step=step if self.start.is_own else 0)
        self.closing.callback(lambda: logger.close(status=self.final_status))
        if self._trackers:
            settings = flatten(config)
            settings |= {key: show(v) for key, v in settings.items() if isinstance(v, list)}
            ids = self.start.tracker_ids  # The trackers add the ids of their runs to these.
            logger.add_trackers(accelerator, self._trackers, self.path.name, settings, ids=ids)
            self.write_summary("running")

    def _resolved_config(self) -> dict[str, Any]:
        """Return the settings for config.yaml, with which this run can be launched again."""
        config: dict[str, Any] = without_secrets(self._cfg)
        config |= {"output_dir": str(self.path), "recipe": self._recipe.path}
        for name in ("precision", "compile"):  # The launcher may have chosen these.
            config["train"][name] = self._identity.settings[f"train.{name}"]
        if config["resume"] == "never":  # That was meant for one launch.
            config["resume"] = "auto"
        return config

    def log_row(self, row: Mapping[str, Any]) -> None:
        """Add a row to the logs, under the current step. Other processes may call it too."""
        progress = self._recipe.progress
        if self.logger and row:
            self.logger.log({"step": progress.step, "epoch": progress.epoch_number, **row})

    def flush_log(self) -> Record:
        """Write the pending rows, and return what a resume needs to find the last one."""
        assert self.logger
        names = self.logger.names_at.get(self._recipe.progress.step, [])
        return {"rows": self.logger.flush(), "rows_at_step": len(names), "names_at_step": names}

    def lineage(self) -> Record:
        """Return what tells this run from others. Both the summary and checkpoints hold it."""
        return self._lineage | {"fingerprint": self._identity.fingerprint.to_text()}

    def summary_as_json(self, status: str, **more: Any) -> bytes:
        """Return the content of summary.json for the present step."""
        results = {
            "status": status,
            "step": self._recipe.progress.step,
            "metrics": self._best.last,
            "best": self._best.record,
        }
        return to_json(results | more | self._provenance | self.lineage(), indent=2)

    def write_summary(self, status: str, **more: Any) -> None:
        write_file(self.path / "summary.json", self.summary_as_json(status, **more))
