"""Write rows of metrics to metrics.jsonl, TensorBoard and Accelerate's other trackers."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator

from trainlib.checkpoint.files import sync, to_json, writing
from trainlib.checkpoint.store import by_step
from trainlib.report.history import METRICS, read_history
from trainlib.report.trackers import Tracker, Trackers

log = logging.getLogger("trainlib")


class Logger:
    """Appends rows to metrics.jsonl and shows them in TensorBoard. Make it on process 0 only.

    Args:
        folder: The run's folder.
        from_step: The step at which a run resumes. TensorBoard forgets what it has from there on,
            and is given those rows of the file again, so that it shows each step once.
    """

    def __init__(self, folder: str | Path, *, from_step: int = 0) -> None:
        from torch.utils.tensorboard import SummaryWriter  # Slow, and only one process needs it.

        self.folder = Path(folder)
        self._trackers: Trackers | None = None
        self._file = self.folder / METRICS
        self._board_folder = self.folder / "tensorboard"
        history = read_history(folder)
        self._rows = len(history)
        if not any(self._board_folder.glob("events.out.tfevents.*")):
            from_step = 0  # TensorBoard has nothing, so it is given all rows.
        with writing(self.folder):
            self._board = SummaryWriter(str(self._board_folder), purge_step=from_step)
            self._file.touch()
        for row in history:
            if row["step"] >= from_step:
                self._log_to_board(row)
        for step, pictures in by_step(self.folder / "analysis").items():
            if step >= from_step:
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
        self._ensure_board_folder()
        with writing(self._file), self._file.open("ab") as stream:
            stream.write(to_json(row))
            self._log_to_board(row)
        self._rows += 1
        if self._trackers is not None:
            self._trackers.log(row)

    def _ensure_board_folder(self) -> None:
        """Recreate TensorBoard's folder if it is gone: each event reopens a file in it."""
        with writing(self._board_folder):
            self._board_folder.mkdir(exist_ok=True)

    def _log_to_board(self, row: Mapping[str, Any]) -> None:
        """Send the numbers in a row to TensorBoard."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        summary = Summary()  # One event for the row, since each costs a write to the file.
        for name, value in row.items():
            if name not in ("step", "epoch"):
                with suppress(TypeError, ValueError):  # In the file, a row can hold anything.
                    number = np.nan if value is None else float(value)
                    summary.value.add(tag=name, simple_value=number)
        assert self._board.file_writer is not None
        self._board.file_writer.add_summary(summary, row["step"])

    def log_pictures(self, folder: Path, step: int) -> None:
        """Show pictures in TensorBoard, under `analysis/`.

        Args:
            folder: All PNG files below it are shown.
            step: The step that they belong to.
        """
        from PIL import Image

        self._ensure_board_folder()
        for file in sorted(folder.rglob("*.[pP][nN][gG]")):
            try:
                with Image.open(file) as image:
                    pixels = np.asarray(image if image.mode == "I;16" else image.convert("RGBA"))
            except (OSError, SyntaxError):  # Pillow has both for a damaged file.
                log.info(f"{file} is not a whole picture: TensorBoard does not get it.")
                continue
            if pixels.ndim == 2:  # 16 bits, which `convert` would clip at 255.
                pixels = (pixels / max(pixels.max(), 1))[..., None]
            tag = f"analysis/{file.relative_to(folder).with_suffix('').as_posix()}"
            self._board.add_image(tag, pixels, step, dataformats="HWC")

    def flush(self) -> int:
        """Put all rows on the disk, as they must be before a checkpoint, and return how many."""
        self._ensure_board_folder()
        with writing(self._file):
            self._file.touch()
            sync(self._file)
            self._board.flush()
        return self._rows

    def close(self, *, status: str = "finished") -> None:
        """Close TensorBoard's writer and the trackers.

        Args:
            status: What W&B and MLflow are told: "finished", "failed" or "interrupted".
        """
        try:
            self._board.close()
        finally:
            if self._trackers is not None:
                self._trackers.close(status)
