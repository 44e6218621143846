"""Read the rows that a run has logged to metrics.jsonl."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"


def read_history(folder: str | Path) -> list[dict[str, Any]]:
    """Return the rows of metrics.jsonl, without damaged lines. The run may still be running.

    Args:
        folder: The run's folder. If it has no such file, the list is empty.
    """
    return [row for _, row in read_lines(Path(folder).expanduser())]


def read_lines(folder: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Yield each valid line of metrics.jsonl, with the row that it holds."""
    with suppress(FileNotFoundError, NotADirectoryError), (folder / METRICS).open("rb") as stream:
        for text in stream:
            # After a power cut, a file can have zeros in place of its last writes.
            for line in text.replace(b"\0", b"\n").splitlines():
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                if isinstance(row, dict) and isinstance(row.get("step"), int):
                    yield line + b"\n", row


def copy_rows(folder: Path, target: Path, step: int, metadata: dict[str, Any]) -> int:
    """Write the lines that metrics.jsonl had when a checkpoint was saved, and return how many.

    `step` and `metadata` are the checkpoint's. Only the lines of that step are held in memory.
    """
    # If damage has taken a row, counting alone would keep a later one, which is then logged again.
    names = metadata.get("names_at_step")
    earlier = 0
    at_the_step = []
    with target.open("wb") as stream:
        for line, row in read_lines(folder):
            if row["step"] < step:
                stream.write(line)
                earlier += 1
            elif row["step"] == step and (not names or sorted(row) in names):
                at_the_step.append(line)
        # Older checkpoints have only the total number of rows.
        del at_the_step[metadata.get("rows_at_step", max(0, metadata["rows"] - earlier)) :]
        stream.writelines(at_the_step)
    return earlier + len(at_the_step)
