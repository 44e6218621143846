"""Draw a command's picture, and write it to the file that --plot names."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axis import XAxis, YAxis
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from trainlib.checkpoint.files import writing
from trainlib.errors import UserError


def check_picture(file: Path) -> None:
    if file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UserError(f"--plot must name a picture, such as curves.png, not {file}.")


@contextmanager
def drawing(file: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure of that many inches, which is written afterwards."""
    check_picture(file)
    with rc_context({"font.size": 8, "text.parse_math": False}):  # A "$" in a name is text.
        plot = Figure(figsize=(width, height), layout="constrained")
        yield plot
        with writing(file), warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "Glyph .* missing from")  # It comes for each letter.
            file.parent.mkdir(parents=True, exist_ok=True)
            plot.savefig(file, dpi=150)
    of_font = ("Glyph ", "Matplotlib currently does not support")
    others = [each.message for each in caught if not str(each.message).startswith(of_font)]
    for message in others:
        warnings.warn(message, stacklevel=2)
    if len(others) < len(caught):
        print(
            "The plot's font lacks letters of these names, and shows boxes for them. Name a font "
            "that has them in a file called matplotlibrc, in the current folder: for Chinese, "
            "'font.family: DejaVu Sans, Noto Sans CJK SC'."
        )


def use_log_scale(axis: XAxis | YAxis) -> None:
    """matplotlib's own labels for it are formulas, which `drawing` has turned off."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")
