"""Accelerate's trackers. In W&B and MLflow, a resumed run goes on as the same run."""

import logging
import os
import posixpath
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from accelerate import Accelerator, tracking

from trainlib.arguments import import_object
from trainlib.errors import UserError, did_you_mean

log = logging.getLogger("trainlib")


def find_trackers(names: Sequence[str]) -> list[Any]:
    """Accelerate would pass over a tracker that is not installed without a word."""
    found, known = [], tracking.LOGGER_TYPE_TO_CLASS
    for name in names:
        if "." in name or ":" in name:
            found.append(import_object(name, "log.trackers")())
        elif name.lower() not in known:
            raise UserError(f"Unknown tracker '{name}'. {did_you_mean(name, known)}")
        elif name.lower() not in map(str, tracking.get_available_trackers()):
            raise UserError(f"log.trackers: {name} is not installed. Run: pip install {name}")
        elif name.lower() != "tensorboard":  # That one is always on.
            found.append(name.lower())
    return found


class Trackers:
    """Starts the trackers, as `accelerator.trackers`. `ids` are those of the runs to continue."""

    def __init__(
        self,
        accelerator: Accelerator,
        trackers: list[Any],
        folder: Path,
        name: str,
        settings: dict[str, Any],
        ids: dict[str, str],
    ) -> None:
        self._accelerator = accelerator
        self._pauses: dict[int, tuple[float, float]] = {}  # Length and end, by the tracker's id.
        project = re.sub(r"[^\w.-]+", "-", Path.cwd().name)[:128] or "trainlib"
        ours = {"wandb": _WandB, "mlflow": _MLflow}
        chosen = [
            ours[each](project, name, ids) if isinstance(each, str) and each in ours else each
            for each in trackers
        ]
        accelerator.project_configuration.logging_dir = str(folder)
        accelerator.trackers = []  # Those of an earlier run in this process are closed.
        accelerator.log_with = tracking.filter_trackers(chosen, folder)
        accelerator.init_trackers(name, config=settings)

    def log(self, row: Mapping[str, Any]) -> None:
        values = {name: value for name, value in row.items() if name != "step"}
        for tracker in self._accelerator.trackers:
            self._attempt(tracker, "log", values, step=row["step"])

    def close(self, status: str) -> None:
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
        pause, end = self._pauses.get(id(tracker), (30, 0))
        began = time.monotonic()
        if began < end:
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
        """W&B drops rows behind its own counter, which a resume cannot turn back."""
        self.run.log(values if step is None else values | {"step": step}, **options)

    def finish(self, status: str = "finished") -> None:
        if status == "interrupted":
            self.run.mark_preempting()
        self.run.finish(exit_code=int(status != "finished"))


class _MLflow(tracking.MLflowTracker):  # type: ignore[misc]
    run_id: str | None

    def __init__(self, project: str, name: str, ids: dict[str, str]) -> None:
        # MLflow's own variables take precedence inside.
        super().__init__(project, run_id=ids.get("mlflow"), run_name=name)
        self._mlflow, self._ids, self._names = import_module("mlflow"), ids, dict[str, str]()

    def start(self) -> None:
        try:
            self._start_or_continue()
        except self._mlflow.MlflowException as error:
            raise UserError(
                f"MLflow cannot start the run: {error}\nIf the experiment '{self.experiment_name}' "
                "was deleted, restore it, or name another in MLFLOW_EXPERIMENT_NAME. To train "
                "without MLflow, take it out of log.trackers."
            ) from None

    def _start_or_continue(self) -> None:
        if self.run_id is not None and "MLFLOW_RUN_ID" not in os.environ:
            try:
                is_there = self._mlflow.get_run(self.run_id).info.lifecycle_stage == "active"
            except self._mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                is_there = False
            if not is_there:
                log.info(f"MLflow no longer has the run {self.run_id}: starting another.")
                self.run_id = None
        super().start()
        self._ids["mlflow"] = self.active_run.info.run_id

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        """MLflow refuses to change a parameter, so a changed setting becomes a tag."""
        before = self.active_run.data.params
        now = {self._accepted(key): str(value)[:500] for key, value in values.items()}
        super().store_init_configuration({k: v for k, v in now.items() if k not in before})
        self._mlflow.set_tags({f"now.{k}": v for k, v in now.items() if before.get(k, v) != v})

    def log(self, values: dict[str, Any], step: int | None = None, **options: Any) -> None:
        super().log({self._accepted(k): v for k, v in values.items()}, step, **options)

    def _accepted(self, name: str) -> str:
        """MLflow takes tidy paths of a few signs. Its file store makes a file of each, so `lr`
        cannot also be the folder of `lr/bias`.
        """
        if name not in self._names:
            plain, taken = re.sub(r"[^/\w.\- ]", "_", name)[:200], self._names.values()
            if posixpath.normpath(plain) != plain or plain.startswith((".", "/")):
                plain = re.sub(r"[/.]", "_", plain)
            if any(plain.startswith(f"{other}/") for other in taken):
                plain = plain.replace("/", ".")
            while any(f"{other}/".startswith(f"{plain}/") for other in taken):
                plain += "_"
            self._names[name] = plain
        return self._names[name]

    def finish(self, status: str = "finished") -> None:
        """End the run in one short attempt, so that a server that is away cannot delay the exit."""
        with patch.dict(
            os.environ, MLFLOW_HTTP_REQUEST_MAX_RETRIES="0", MLFLOW_HTTP_REQUEST_TIMEOUT="10"
        ):
            self._mlflow.end_run("KILLED" if status == "interrupted" else status.upper())
