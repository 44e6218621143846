"""Write rows of metrics to metrics.jsonl, TensorBoard and Accelerate's other trackers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from trainlib.checkpoint.files import sync, to_json, writing
from trainlib.checkpoint.store import by_step
from trainlib.report.board import Board
from trainlib.report.history import METRICS, read_lines
from trainlib.report.trackers import Tracker, Trackers


class Logger:
    """Appends rows to metrics.jsonl and shows them in TensorBoard. Make it on process 0 only.

    Args:
        folder: The run's folder.
        from_step: The step at which a run resumes. TensorBoard forgets what it has from there on,
            and is given those rows of the file again, so that it shows each step once.
    """

    def __init__(self, folder: str | Path, *, from_step: int = 0) -> None:
        self.folder = Path(folder)
        self._trackers: Trackers | None = None
        self._file = self.folder / METRICS
        self._rows = 0
        # For the step of the last row alone, the sorted names of each of its rows.
        self.names_at: dict[int, list[list[str]]] = {}
        self._board = Board(self.folder / "tensorboard", from_step)
        with writing(self.folder):
            self._file.touch()
        for _, row in read_lines(self.folder):
            self._rows += 1
            if row["step"] >= self._board.from_step:
                self._add(row)
        for step, pictures in by_step(self.folder / "analysis").items():
            if step >= self._board.from_step:
                self.log_pictures(pictures, step)

    def add_trackers(
        self,
        accelerator: Accelerator,
        trackers: list[Tracker],
        name: str,
        settings: dict[str, Any],
        *,
        ids: dict[str, str] | None = None,
    ) -> None:
        """Send all later rows to Accelerate's trackers too.

        Args:
            accelerator: The `Accelerator` that starts them.
            trackers: Names such as "wandb" and "mlflow", or tracker objects.
            name: The run's name in the trackers.
            settings: The settings for them to store with the run.
            ids: Is filled with the run's ids in W&B and MLflow. Pass it again to continue those.
        """
        ids = {} if ids is None else ids
        self._trackers = Trackers(accelerator, trackers, self.folder, name, settings, ids)

    def log(self, row: Mapping[str, Any]) -> None:
        """Append a row.

        Args:
            row: The "step", and any numbers by name.
        """
        with writing(self._file), self._file.open("ab") as stream:
            stream.write(to_json(row))
        self._add(row)
        self._rows += 1
        if self._trackers is not None:
            self._trackers.log(row)

    def _add(self, row: Mapping[str, Any]) -> None:
        """Show a row of the file in TensorBoard, and note its names."""
        self._board.add_row(row)
        step = int(row["step"])
        self.names_at = {step: self.names_at.get(step, [])}
        self.names_at[step].append(sorted(row, key=str))

    def log_pictures(self, folder: Path, step: int) -> None:
        """Show pictures in TensorBoard, under `analysis/`.

        Args:
            folder: All PNG files below it are shown.
            step: The step that they belong to.
        """
        for file in sorted(folder.rglob("*.[pP][nN][gG]")):
            tag = f"analysis/{file.relative_to(folder).with_suffix('').as_posix()}"
            self._board.add_picture(tag, file, step)

    def flush(self) -> int:
        """Put all rows on the disk, as they must be before a checkpoint, and return how many."""
        with writing(self._file):
            self._file.touch()
            sync(self._file)
        return self._rows

    def close(self, *, status: str = "finished") -> None:
        """Close the trackers.

        Args:
            status: What W&B and MLflow are told: "finished", "failed" or "interrupted".
        """
        if self._trackers is not None:
            self._trackers.close(status)
