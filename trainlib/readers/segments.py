"""The table of segments: in which video each action lies, from which frame to which."""

import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainlib.errors import UserError
from trainlib.readers.labels import NO_VALUE, is_misspelt_split
from trainlib.readers.tables import read_table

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


def read_segments(root: Path, segments: str | None, val_segments: str | None) -> list[Segment]:
    """From the tables that these name. The first is by default in or beside the features."""
    usual = [folder / "segments.csv" for folder in (root, root.absolute().parent)]
    found = next((file for file in usual if file.is_file()), usual[0])
    table = _read_table(Path(segments).expanduser() if segments else found)
    if val_segments is None:
        return table
    if any(segment.split == "val" for segment in table):
        raise UserError("The table has a split 'val' of its own, so leave out data.val_segments.")
    val = _read_table(Path(val_segments).expanduser())
    for segment in table:
        segment.split = segment.split or "train"
    for segment in val:
        segment.split = "val"
    return table + val


def _read_table(file: Path) -> list[Segment]:
    if not file.is_file():
        raise UserError(f"There is no table of segments at {file}. Name it in data.segments.")
    headers, segments = [name for names in _HEADERS.values() for name in names], []
    for line, row in read_table(file, headers, at_least=3):
        cells = {}
        for column, names in _HEADERS.items():
            if found := [row[name] or "" for name in names if name in row]:
                cells[column] = found[0].strip()
            elif column in ("video", "start", "end"):
                raise UserError(f"{file} has no '{column}' among its columns: {', '.join(row)}.")
        segments.append(_segment(cells, f"{file}, line {line}"))
    if not segments:
        raise UserError(f"{file} needs rows below a header with video, start, end and action.")
    return segments


def _segment(cells: dict[str, str], origin: str) -> Segment:
    start, end = (_frame(cells[name], name, origin) for name in ("start", "end"))
    if end <= start:
        raise UserError(f"{origin}: the end ({end}) must come after the start ({start}).")
    given = {name: cells.get(name, "") for name in ("action", "verb", "noun")}
    labels = {name: cell for name, cell in given.items() if not _is_empty(cell)}
    if "action" not in cells and len(labels) == 2:
        labels = {"action": f"{labels['verb']} {labels['noun']}", **labels}
    split = _split(cells["split"], origin) if "split" in cells else None
    return Segment(cells["video"], start, end, labels, split, origin)


def _split(cell: str, origin: str) -> str:
    """A name of the user's own, such as test_unseen, makes a split of its own."""
    name = unicodedata.normalize("NFKC", cell).lower().rstrip(".")
    if is_misspelt_split(name):
        raise UserError(f"{origin}: the split is '{cell}'. Did you mean train, val or test?")
    return _SPLITS.get(name, name)


def _is_empty(cell: str) -> bool:
    """In a video, "None" and "null" can name the class of doing nothing."""
    return not cell or (cell not in ("None", "null", "Null") and bool(NO_VALUE.fullmatch(cell)))


def _frame(cell: str, name: str, origin: str) -> int:
    with suppress(ValueError):
        if (number := float(cell)).is_integer() and number >= 0:
            return int(number)
    raise UserError(f"{origin}: the {name} must be a frame's number, not '{cell}'.")
