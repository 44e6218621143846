"""Read the rows that a run has logged to metrics.jsonl."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"


def read_history(folder: str | Path) -> list[dict[str, Any]]:
    """Return the rows of metrics.jsonl, without damaged lines. The run may still be going on.

    Args:
        folder: The run's folder. If it has no such file, the list is empty.
    """
    return [row for _, row in read_rows(Path(folder).expanduser())]


def read_rows(folder: Path) -> list[tuple[bytes, dict[str, Any]]]:
    """Each sound line, with its row."""
    content, rows = b"", []
    with suppress(FileNotFoundError, NotADirectoryError):
        content = (folder / METRICS).read_bytes()
    # After a power cut, a file can have zeros in place of its last writes.
    for line in content.replace(b"\0", b"\n").splitlines():
        with suppress(ValueError):
            row = json.loads(line)
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                rows.append((line + b"\n", row))
    return rows


def lines_until(folder: Path, step: int, facts: dict[str, Any]) -> list[bytes]:
    """The lines that had been written when the checkpoint with these facts was saved."""
    rows = read_rows(folder)
    earlier = [line for line, row in rows if row["step"] < step]
    at_the_step = [line for line, row in rows if row["step"] == step]
    count = facts.get("rows_at_step", max(0, facts["rows"] - len(earlier)))
    return earlier + at_the_step[:count]
