"""The table of segments: in which video each action lies, from which frame to which."""

import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from trainlib import UserError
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
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# What R, pandas, SQL, spreadsheets and people write where there is no value.
_NO_VALUE = re.compile(r"(?i:#?n/?a|<na>|nan|\\n|#\w+[!?])|NULL|[-?]*")


@dataclass
class Segment:
    video: str
    start: int
    end: int  # The first frame after it.
    labels: dict[str, str]  # Its action, verb and noun, as far as they are given. They are text.
    split: str | None = None
    origin: str = "simulated"  # For messages.


def read_segments(file: Path) -> list[Segment]:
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
    labels = {name: cell for name, cell in given.items() if not _NO_VALUE.fullmatch(cell)}
    if "action" not in cells and len(labels) == 2:
        labels = {"action": f"{labels['verb']} {labels['noun']}", **labels}
    split = _split(cells["split"], origin) if "split" in cells else None
    return Segment(cells["video"], start, end, labels, split, origin)


def _split(cell: str, origin: str) -> str:
    """A name of the user's own, such as test_unseen, makes a split of its own."""
    if (name := unicodedata.normalize("NFKC", cell).lower().rstrip(".")) in _SPLITS:
        return _SPLITS[name]
    if _NO_VALUE.fullmatch(cell):
        raise UserError(f"{origin}: the split is empty.")
    similar = [usual for usual in _SPLITS if name.isalpha() and len(name) <= len(usual) + 1]
    shortened = [usual for usual in _SPLITS if usual.startswith(name)]
    if meant := shortened or get_close_matches(name, similar, n=1, cutoff=0.66):
        raise UserError(
            f"{origin}: is the split '{cell}' meant to be '{meant[0]}'? Correct it, or give it "
            "a name that is less alike."
        )
    return name


def _frame(cell: str, name: str, origin: str) -> int:
    with suppress(ValueError):
        if (number := float(cell)).is_integer() and number >= 0:
            return int(number)
    raise UserError(f"{origin}: the {name} must be a frame's number, not '{cell}'.")
