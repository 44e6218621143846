"""Rows of figures, to metrics.jsonl, TensorBoard and Accelerate's other trackers."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, filter_trackers, get_available_trackers

from trainlib.arguments import import_object
from trainlib.checkpoint.files import sync, to_json, writing
from trainlib.checkpoint.store import by_step
from trainlib.errors import UserError, did_you_mean


def read_history(folder: str | Path) -> list[dict[str, Any]]:
    """The rows of a run's metrics.jsonl. The run may be going on."""
    return [json.loads(line) for line in whole_lines(Path(folder).expanduser() / "metrics.jsonl")]


def whole_lines(file: Path) -> list[bytes]:
    lines = file.read_bytes().splitlines(keepends=True) if file.is_file() else []
    return [line for line in lines if line.endswith(b"\n")]


def find_trackers(names: Sequence[str]) -> list[Any]:
    """Accelerate would pass over a tracker that is not installed without a word."""
    found = []
    for name in names:
        if "." in name or ":" in name:
            found.append(import_object(name, "log.trackers")())
        elif name.lower() not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"Unknown tracker '{name}'. {did_you_mean(name, LOGGER_TYPE_TO_CLASS)}")
        elif name.lower() not in map(str, get_available_trackers()):
            raise UserError(f"log.trackers: {name} is not installed. Run: pip install {name}")
        elif name.lower() != "tensorboard":  # That one is always on.
            found.append(name.lower())
    return found


class Logger:
    """Appends rows to a run's metrics.jsonl and shows them in TensorBoard. For process 0 only.

    TensorBoard forgets what it has from `from_step` on, and is given those rows of the file again,
    so that after a resume it shows each step once.
    """

    def __init__(self, folder: str | Path, *, from_step: int = 0) -> None:
        from torch.utils.tensorboard import SummaryWriter  # Slow, and only one process needs it.

        self.folder = Path(folder)
        self._accelerator: Accelerator | None = None
        self._file, history = self.folder / "metrics.jsonl", read_history(folder)
        self._rows = len(history)
        with writing(self.folder):
            self._board = SummaryWriter(str(self.folder / "tensorboard"), purge_step=from_step)
            self._file.touch()
        for row in history:
            if row["step"] >= from_step:
                self._to_board(row)
        for step, pictures in by_step(self.folder / "analysis").items():
            if step >= from_step:
                self.log_pictures(pictures, step)

    def add_trackers(
        self, accelerator: Accelerator, trackers: list[Any], name: str, settings: dict[str, Any]
    ) -> None:
        accelerator.project_configuration.logging_dir = str(self.folder)
        accelerator.log_with = filter_trackers(trackers, self.folder)
        accelerator.init_trackers(name, config=settings)
        self._accelerator = accelerator

    def log(self, row: Mapping[str, Any]) -> None:
        """`row` holds "step", and any numbers."""
        with writing(self._file), self._file.open("ab") as stream:
            stream.write(to_json(row))
            self._to_board(row)
        self._rows += 1
        if self._accelerator is not None:
            self._accelerator.log({k: v for k, v in row.items() if k != "step"}, step=row["step"])

    def _to_board(self, row: Mapping[str, Any]) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        summary = Summary()  # One event for the row, since each costs a write to the file.
        for name, value in row.items():
            if name not in ("step", "epoch"):
                summary.value.add(tag=name, simple_value=np.nan if value is None else float(value))
        assert self._board.file_writer is not None
        self._board.file_writer.add_summary(summary, row["step"])

    def log_pictures(self, folder: Path, step: int) -> None:
        from PIL import Image

        for file in sorted(folder.rglob("*.[pP][nN][gG]")):
            with Image.open(file) as image:
                pixels = np.asarray(image if image.mode == "I;16" else image.convert("RGBA"))
            if pixels.ndim == 2:  # 16 bits, which `convert` would clip at 255.
                pixels = (pixels / max(pixels.max(), 1))[..., None]
            tag = f"analysis/{file.relative_to(folder).with_suffix('').as_posix()}"
            self._board.add_image(tag, pixels, step, dataformats="HWC")

    def flush(self) -> int:
        """Put all rows on the disk, as they must be before a checkpoint. Returns their number."""
        with writing(self._file):
            sync(self._file)
            self._board.flush()
        return self._rows

    def close(self) -> None:
        self._board.close()
        if self._accelerator is not None:
            for tracker in self._accelerator.trackers:
                tracker.finish()
