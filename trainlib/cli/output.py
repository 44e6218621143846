"""The commands' tables and pictures."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainlib.checkpoint.files import writing
from trainlib.errors import UserError


def format_table(rows: list[list[str]]) -> list[str]:
    """One line for each row, with the columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


@contextmanager
def drawing(file: Path, width: float, height: float) -> Iterator[Any]:
    """Yield a matplotlib figure of that many inches, and write it to the file afterwards."""
    import matplotlib.figure  # Not at the top, since a trial's processes draw nothing.

    check_picture_name(file)
    with matplotlib.rc_context({"font.size": 8, "text.parse_math": False}):  # A "$" is text.
        plot = matplotlib.figure.Figure(figsize=(width, height), layout="constrained")
        yield plot
        with writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            plot.savefig(file, dpi=150)


def check_picture_name(file: Path) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    if file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UserError(f"--plot must name a picture, such as curves.png, not {file}.")


def use_log_scale(axis: Any) -> None:
    """matplotlib's own labels for it are formulas, which `drawing` has turned off."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")
