"""A classifier's confusion matrix on a split, and the mistakes that it is surest of."""

import logging
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from trainlib.readers.image_files import as_image
from trainlib.readers.images.dataset import Images

log = logging.getLogger("trainlib")

# A "$" in a class's name is text.
_STYLE: Any = {"font.size": 8, "text.parse_math": False, "pdf.fonttype": 42}
_MOST_CLASSES = 25


@torch.no_grad()
def draw_figures(model: torch.nn.Module, split: Images, folder: Path, most: int | None) -> None:
    """Write both as PNG and PDF, of the `most` first images. The model must return logits."""
    classes, device = split.info["classes"], next(model.parameters()).device
    labels = split.labels[:most]
    batches = (split.__getitems__(part.tolist()) for part in torch.arange(len(labels)).split(32))
    best = [model(batch["image"].to(device)).softmax(1).max(1) for batch in batches]
    confidence, guesses = (torch.cat(column).cpu() for column in zip(*best, strict=True))
    order, mistakes = confidence.argsort(descending=True, stable=True), []
    for i in order[(guesses != labels)[order]][:18].tolist():
        guess, truth = _short(classes[guesses[i]]), _short(classes[labels[i]])
        caption = f"{guess} ({confidence[i].item():.0%})", f"true: {truth}"
        mistakes.append((as_image(split.pixels([i])[0].numpy()), caption))

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing from")  # It comes for each letter.
        confusion = _confusion_matrix(labels.numpy(), guesses.numpy(), classes)
        for name, figure in {"confusion": confusion, "mistakes": _gallery(mistakes)}.items():
            figure.savefig(folder / f"{name}.png", dpi=200)
            figure.savefig(folder / f"{name}.pdf", metadata={"CreationDate": None})
    if caught:
        log.info(f"matplotlib: {caught[0].message} A matplotlibrc file can set font.family.")


def _confusion_matrix(labels: np.ndarray, guesses: np.ndarray, classes: Sequence[str]) -> Figure:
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
    return figure


def _gallery(mistakes: Sequence[tuple[Image.Image, Sequence[str]]]) -> Figure:
    """Each is an image and the lines of its caption."""
    columns = min(max(len(mistakes), 3), 6)
    rows = max(-(-len(mistakes) // columns), 1)
    figure = Figure(figsize=(1.2 * columns, 1.45 * rows + 0.3), layout="constrained")
    figure.suptitle("The most confident mistakes" if mistakes else "No mistakes")
    for place, (image, lines) in enumerate(mistakes, 1):
        axes = figure.add_subplot(rows, columns, place, xticks=[], yticks=[])
        axes.imshow(image.convert("RGB"), interpolation="nearest" if image.width <= 64 else None)
        axes.set_xlabel("\n".join(textwrap.fill(line, 21) for line in lines), size=7, labelpad=2)
    return figure


def _short(name: str) -> str:
    name = name.encode(errors="replace").decode()
    return name if len(name) <= 24 else name[:23] + "…"
