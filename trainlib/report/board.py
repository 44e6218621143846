"""Write TensorBoard's event files."""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from trainlib.checkpoint.files import writing

log = logging.getLogger("trainlib")

_PREFIX = "events.out.tfevents."


class Board:
    """One launch's event file, which makes TensorBoard forget what it has from `from_step` on.

    TensorBoard reads the files in the order of their names. torch's `SummaryWriter` names them by
    the second, the host and the process id, so a quick restart could sort before the last launch.

    Attributes:
        from_step: As it was given, or 0 if there is no earlier file.
    """

    def __init__(self, folder: Path, from_step: int) -> None:
        files = folder.glob(f"{_PREFIX}{'[0-9]' * 10}.*")
        earlier = [int(file.name.split(".")[3]) for file in files]
        seconds = max(int(time.time()), max(earlier, default=0) + 1)
        self._file = folder / f"{_PREFIX}{seconds}.trainlib"
        self.from_step = from_step if earlier else 0
        self._write(file_version="brain.Event:2")
        self._write(step=self.from_step, session_log=SessionLog(status=SessionLog.START))

    def _write(self, **fields: Any) -> None:
        """Append an event. The folder may have been deleted since the last one."""
        event = Event(wall_time=time.time(), **fields)
        with writing(self._file):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("ab") as stream:
                RecordWriter(stream).write(event.SerializeToString())

    def add_row(self, row: Mapping[str, Any]) -> None:
        """Add the numbers in a row of metrics.jsonl."""
        summary = Summary()
        for name, value in row.items():
            if name not in ("step", "epoch"):
                with suppress(TypeError, ValueError):  # In the file, a row can hold anything.
                    number = np.nan if value is None else float(value)
                    summary.value.add(tag=name, simple_value=number)
        self._write(step=row["step"], summary=summary)

    def add_picture(self, tag: str, file: Path, step: int) -> None:
        """Add a PNG file, unless it is damaged."""
        try:
            with Image.open(file) as image:
                image.load()
        except (OSError, SyntaxError):  # Pillow has both for a damaged file.
            log.info(f"{file} is not a whole picture: TensorBoard does not get it.")
            return
        picture = Summary.Image(
            height=image.height, width=image.width, encoded_image_string=file.read_bytes()
        )
        self._write(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=picture)]))
