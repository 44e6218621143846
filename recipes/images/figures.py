"""The confusion matrix, and the mistakes that the model is surest of."""

import logging
import textwrap
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

log = logging.getLogger("trainlib")

_STYLE: Any = {
    "font.size": 8,
    "text.parse_math": False,
    "pdf.fonttype": 42,
}  # A "$" in a name is text.
_MOST_CLASSES = 25


def _save(figure: Figure, file: Path) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing from")  # It comes for each letter.
        figure.savefig(file.with_suffix(".png"), dpi=200)
        figure.savefig(file.with_suffix(".pdf"), metadata={"CreationDate": None})
    for warning in caught:
        if str(warning.message).startswith(("Glyph ", "Matplotlib currently does not support")):
            _tell_of_font()
        else:
            warnings.warn(warning.message, stacklevel=2)


@cache  # Once is enough.
def _tell_of_font() -> None:
    log.info(
        "The figures' font lacks letters of the class names, and shows boxes for them. Name a font "
        "that has them in a file called matplotlibrc, in the current folder: for Chinese, "
        "'font.family: DejaVu Sans, Noto Sans CJK SC'."
    )


def _short(name: str) -> str:
    name = name.encode(errors="replace").decode()
    return name if len(name) <= 24 else name[:23] + "…"


@matplotlib.rc_context(_STYLE)
def draw_confusion(
    labels: np.ndarray, guesses: np.ndarray, classes: Sequence[str], file: Path
) -> None:
    """Counts, shaded by their share of the true class. Of many classes, the most confused."""
    wrong = labels != guesses
    trouble = np.bincount(np.concatenate([labels[wrong], guesses[wrong]]), minlength=len(classes))
    shown = np.sort(np.argsort(-trouble, kind="stable")[:_MOST_CLASSES])
    counts = np.array([np.bincount(guesses[labels == c], minlength=len(classes)) for c in shown])
    shares, counts = (counts / counts.sum(1, keepdims=True).clip(1))[:, shown], counts[:, shown]

    side = 2.0 + 0.3 * len(shown)
    figure = Figure(figsize=(side + 0.8, side), layout="compressed")
    axes, names = figure.subplots(), [_short(classes[c]) for c in shown]
    shading = axes.imshow(100 * shares, cmap="Blues", vmin=0, vmax=100)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.55 else "black" if count else "0.75"
        axes.text(column, row, str(count), ha="center", va="center", color=colour, size=7)
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(shown)), names)
    title = f"Accuracy {1 - wrong.mean():.1%} on {len(labels):,} images"
    if len(shown) < len(classes):
        title += f"\n(the {len(shown)} most confused of {len(classes)} classes)"
    axes.set(xlabel="Predicted class", ylabel="True class", title=title)
    figure.colorbar(shading, label="Share of the true class (%)")
    _save(figure, file)


@matplotlib.rc_context(_STYLE)
def draw_mistakes(mistakes: Sequence[tuple[Image.Image, str, str, float]], file: Path) -> None:
    """Each is the image, its true class, the predicted class and the confidence."""
    columns = min(max(len(mistakes), 3), 6)
    rows = max(-(-len(mistakes) // columns), 1)
    figure = Figure(figsize=(1.2 * columns, 1.45 * rows + 0.3), layout="constrained")
    figure.suptitle("The most confident mistakes" if mistakes else "No mistakes")
    for place, (image, label, guess, confidence) in enumerate(mistakes, 1):
        axes = figure.add_subplot(rows, columns, place, xticks=[], yticks=[])
        axes.imshow(image.convert("RGB"), interpolation="nearest" if image.width <= 64 else None)
        lines = f"{_short(guess)} ({confidence:.0%})", f"true: {_short(label)}"
        axes.set_xlabel("\n".join(textwrap.fill(line, 21) for line in lines), size=7, labelpad=2)
    _save(figure, file)
