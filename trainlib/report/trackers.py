"""Accelerate's trackers. In W&B and MLflow, a resumed run continues as the same run."""

import logging
import os
import posixpath
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias
from unittest.mock import patch

from accelerate import Accelerator, tracking

from trainlib.arguments import import_object
from trainlib.errors import UserError, did_you_mean

log = logging.getLogger("trainlib")

Tracker: TypeAlias = str | tracking.GeneralTracker  # A name such as "wandb", or a tracker object.


def find_trackers(names: Sequence[str]) -> list[Tracker]:
    """Return the trackers that `log.trackers` names, or raise `UserError` if one is not installed.

    Accelerate would skip such a tracker silently.
    """
    known = tracking.LOGGER_TYPE_TO_CLASS
    found = []
    for name in names:
        lower = name.lower()
        if "." in name or ":" in name:
            tracker_class = import_object(name, "log.trackers")
            found.append(tracker_class())
        elif lower not in known:
            raise UserError(f"Unknown tracker '{name}'. {did_you_mean(name, known)}")
        elif lower not in map(str, tracking.get_available_trackers()):
            raise UserError(f"log.trackers: {name} is not installed. Run: pip install {name}")
        elif lower != "tensorboard":  # That one is always on.
            found.append(lower)
    return found


class Trackers:
    """Starts trackers as `accelerator.trackers`, and keeps their failures from ending the run.

    The arguments are those of `Logger.add_trackers`, and `folder` is the run's.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        trackers: list[Tracker],
        folder: Path,
        name: str,
        settings: dict[str, Any],
        ids: dict[str, str],
    ) -> None:
        self._accelerator = accelerator
        # By the id of a tracker that has failed: the length of its pause, and when that ends.
        self._pauses: dict[int, tuple[float, float]] = {}
        project = re.sub(r"[^\w.-]+", "-", Path.cwd().name)[:128] or "trainlib"
        chosen = []
        for tracker in trackers:
            if tracker == "wandb":
                tracker = _WandB(project, name, ids)
            elif tracker == "mlflow":
                tracker = _MLflow(project, name, ids)
            chosen.append(tracker)
        accelerator.project_configuration.logging_dir = str(folder)
        accelerator.trackers = []  # Those of an earlier run in this process are closed.
        accelerator.log_with = tracking.filter_trackers(chosen, folder)
        accelerator.init_trackers(name, config=settings)

    def log(self, row: Mapping[str, Any]) -> None:
        values = {name: value for name, value in row.items() if name != "step"}
        for tracker in self._accelerator.trackers:
            self._attempt(tracker, "log", values, step=row["step"])

    def close(self, status: str) -> None:
        """Finish all trackers. W&B and MLflow are told the run's status, even during a pause."""
        for tracker in self._accelerator.trackers:
            if isinstance(tracker, _WandB | _MLflow):
                # Left open, these two would end their run at exit, and wait for the server there.
                self._pauses.pop(id(tracker), None)
                self._attempt(tracker, "finish", status)
            else:
                self._attempt(tracker, "finish")

    def _attempt(
        self, tracker: tracking.GeneralTracker, method: str, *args: Any, **kwargs: Any
    ) -> None:
        """Call a tracker, unless it has failed lately. Each failure in a row doubles the pause."""
        pause, paused_until = self._pauses.get(id(tracker), (30, 0))
        began = time.monotonic()
        if began < paused_until:
            return
        try:
            getattr(tracker, method)(*args, **kwargs)
            self._pauses.pop(id(tracker), None)
        except Exception as error:  # A server that is away is no reason to lose a run.
            now = time.monotonic()
            pause = max(2 * pause, 10 * (now - began))  # MLflow retries for four minutes.
            self._pauses[id(tracker)] = pause, now + pause
            log.warning(
                f"{tracker.name} has missed a call to {method}, and is left alone for {pause:.0f} "
                f"s. metrics.jsonl has all rows. The error was: {error}"
            )


class _WandB(tracking.WandBTracker):  # type: ignore[misc]
    """Continues the W&B run that `ids` names, or starts one and adds it to `ids`."""

    def __init__(self, project: str, name: str, ids: dict[str, str]) -> None:
        ids["wandb"] = os.environ.get("WANDB_RUN_ID") or ids.get("wandb") or uuid.uuid4().hex[:12]
        ids["wandb_project"] = os.environ.get("WANDB_PROJECT") or ids.get("wandb_project", project)
        super().__init__(
            ids["wandb_project"],
            name=os.environ.get("WANDB_NAME", name),
            id=ids["wandb"],
            resume=os.environ.get("WANDB_RESUME", "allow"),
        )

    def start(self) -> None:
        super().start()
        self.run.define_metric("*", step_metric="step")

    def log(self, values: dict[str, Any], step: int | None = None, **options: Any) -> None:
        """Log the step as a plain value, and not as W&B's own counter.

        W&B drops rows that lie behind that counter, and a resume cannot turn it back.
        """
        self.run.log(values if step is None else values | {"step": step}, **options)

    def finish(self, status: str = "finished") -> None:
        if status == "interrupted":
            self.run.mark_preempting()
        self.run.finish(exit_code=int(status != "finished"))


class _MLflow(tracking.MLflowTracker):  # type: ignore[misc]
    """Continues the MLflow run that `ids` names, or starts one and adds it to `ids`."""

    run_id: str | None

    def __init__(self, project: str, name: str, ids: dict[str, str]) -> None:
        # MLflow's own variables take precedence inside.
        super().__init__(project, run_id=ids.get("mlflow"), run_name=name)
        self._mlflow = import_module("mlflow")
        self._ids = ids
        self._valid_names: dict[str, str] = {}

    def start(self) -> None:
        try:
            if self.run_id is not None and "MLFLOW_RUN_ID" not in os.environ and self._is_gone():
                log.info(f"MLflow no longer has the run {self.run_id}: starting another.")
                self.run_id = None
            super().start()
        except self._mlflow.MlflowException as error:
            raise UserError(
                f"MLflow cannot start the run: {error}\nIf the experiment '{self.experiment_name}' "
                "was deleted, restore it, or name another in MLFLOW_EXPERIMENT_NAME. To train "
                "without MLflow, take it out of log.trackers."
            ) from None
        self._ids["mlflow"] = self.active_run.info.run_id

    def _is_gone(self) -> bool:
        """Return whether the run to continue has been deleted, or is unknown to the server."""
        try:
            stage: str = self._mlflow.get_run(self.run_id).info.lifecycle_stage
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return True
        return stage != "active"

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        """Store new settings as parameters, and changed ones as tags: parameters cannot change."""
        stored = self.active_run.data.params
        current = {self._valid_name(key): str(value)[:500] for key, value in values.items()}
        super().store_init_configuration({k: v for k, v in current.items() if k not in stored})
        self._mlflow.set_tags({f"now.{k}": v for k, v in current.items() if stored.get(k, v) != v})

    def log(self, values: dict[str, Any], step: int | None = None, **options: Any) -> None:
        super().log({self._valid_name(k): v for k, v in values.items()}, step, **options)

    def _valid_name(self, name: str) -> str:
        """Return a name that MLflow accepts: a normalised relative path of a few characters.

        Its file store makes a file of each name, so `lr` cannot also be the folder of `lr/bias`.
        """
        if name not in self._valid_names:
            taken = self._valid_names.values()
            valid = re.sub(r"[^/\w.\- ]", "_", name)[:200]
            if posixpath.normpath(valid) != valid or valid.startswith((".", "/")):
                valid = re.sub(r"[/.]", "_", valid)
            if any(valid.startswith(f"{other}/") for other in taken):  # Its folder is a file.
                valid = valid.replace("/", ".")
            while any(f"{other}/".startswith(f"{valid}/") for other in taken):  # It exists.
                valid += "_"
            self._valid_names[name] = valid
        return self._valid_names[name]

    def finish(self, status: str = "finished") -> None:
        """End the run in one short attempt, so that a server that is away cannot delay the exit."""
        with patch.dict(
            os.environ, MLFLOW_HTTP_REQUEST_MAX_RETRIES="0", MLFLOW_HTTP_REQUEST_TIMEOUT="10"
        ):
            self._mlflow.end_run("KILLED" if status == "interrupted" else status.upper())
