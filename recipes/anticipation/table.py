"""The table of segments: in which video each action lies, from which frame to which."""

import csv
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainlib import UserError, open_text

# Each column, and the headers that it may have. The first that is there counts.
_HEADERS = {
    "video": ("video", "video_id"),
    "start": ("start", "start_frame"),
    "end": ("end", "end_frame", "stop_frame", "stop"),
    "action": ("action_class", "action_id", "action", "label"),
    "verb": ("verb_class", "verb_id", "verb"),
    "noun": ("noun_class", "noun_id", "noun"),
    "split": ("split",),
}
_SPLITS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


@dataclass
class Segment:
    video: str
    start: int
    end: int  # The first frame after it.
    labels: dict[str, str]  # Its action, verb and noun, as far as they are given. They are text.
    split: str | None = None
    origin: str = "simulated"  # For messages.


def read_table(file: Path) -> list[Segment]:
    if not file.is_file():
        raise UserError(f"There is no table of segments at {file}. Name it in data.segments.")
    with open_text(file) as stream:
        lines = list(stream)
    top, delimiter, columns = _find_header(lines, file)
    rows, segments = csv.reader(lines[top:], delimiter=delimiter, skipinitialspace=True), []
    for row in rows:
        if any(cell.strip() for cell in row):
            cells = {name: "".join(row[at : at + 1]).strip() for name, at in columns.items()}
            segments.append(_segment(cells, f"{file}, line {top + rows.line_num}"))
    if not segments:
        raise UserError(f"{file} lists no segments.")
    return segments


def _find_header(lines: list[str], file: Path) -> tuple[int, str, dict[str, int]]:
    """Its line's number, the delimiter, and each column's place. A title may stand above it."""
    for number, line in enumerate(lines, 1):
        delimiter = max(",;\t|", key=line.count)
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        headers = [cell.strip().lower().replace(" ", "_") for cell in cells]
        columns = {}
        for column, names in _HEADERS.items():
            if found := [headers.index(name) for name in names if name in headers]:
                columns[column] = found[0]
        missing = [column for column in ("video", "start", "end") if column not in columns]
        if not missing:
            return number, delimiter, columns
        if len(missing) == 1:
            raise UserError(f"{file}, line {number}: no '{missing[0]}' among: {line.strip()[:200]}")
    raise UserError(f"{file} needs a header with the columns video, start, end and action.")


def _segment(cells: dict[str, str], origin: str) -> Segment:
    start, end = (_frame(cells[name], name, origin) for name in ("start", "end"))
    if end <= start:
        raise UserError(f"{origin}: the end ({end}) must come after the start ({start}).")
    labels = {name: cells[name] for name in ("action", "verb", "noun") if cells.get(name)}
    if "action" not in cells and len(labels) == 2:
        labels = {"action": f"{labels['verb']} {labels['noun']}", **labels}
    split = cells.get("split")
    if split == "":
        raise UserError(f"{origin}: the split is empty.")
    if split:
        split = _SPLITS.get(split.lower(), split.lower())
    return Segment(cells["video"], start, end, labels, split, origin)


def _frame(cell: str, name: str, origin: str) -> int:
    with suppress(ValueError):
        if (number := float(cell)).is_integer() and number >= 0:
            return int(number)
    raise UserError(f"{origin}: the {name} must be a frame's number, not '{cell}'.")
