"""Read the rows that a run has logged to metrics.jsonl."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"


def read_history(folder: str | Path) -> list[dict[str, Any]]:
    """Return the rows of metrics.jsonl, without damaged lines. The run may still be running.

    Args:
        folder: The run's folder. If it has no such file, the list is empty.
    """
    return [row for _, row in _read_lines(Path(folder).expanduser())]


def _read_lines(folder: Path) -> list[tuple[bytes, dict[str, Any]]]:
    """Return each valid line of metrics.jsonl, with the row that it holds."""
    try:
        content = (folder / METRICS).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return []
    rows = []
    # After a power cut, a file can have zeros in place of its last writes.
    for line in content.replace(b"\0", b"\n").splitlines():
        with suppress(ValueError):
            row = json.loads(line)
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                rows.append((line + b"\n", row))
    return rows


def lines_until(folder: Path, step: int, metadata: dict[str, Any]) -> list[bytes]:
    """Return the lines that metrics.jsonl had when a checkpoint with this metadata was saved."""
    rows = _read_lines(folder)
    earlier = [line for line, row in rows if row["step"] < step]
    # If damage has taken a row, counting alone would keep a later one, which is then logged again.
    names = metadata.get("names_at_step")
    at_the_step = [
        line for line, row in rows if row["step"] == step and (not names or sorted(row) in names)
    ]
    # Older checkpoints have only the total number of rows.
    count = metadata.get("rows_at_step", max(0, metadata["rows"] - len(earlier)))
    return earlier + at_the_step[:count]
