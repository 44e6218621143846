"""From a listed image to its pixels."""

import os
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from trainlib import read_image


def open_cell(cell: dict[str, Any], at_least: int | None = None) -> Image.Image:
    """`cell` holds "bytes" or a "path". A JPEG may come smaller, but `at_least` on each side."""
    return read_image(cell.get("bytes") or os.fsdecode(cell.get("path") or ""), at_least=at_least)


def fit(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """The largest centred part with the proportions of (height, width), at that size."""
    return image if image.size == size[::-1] else ImageOps.fit(image, size[::-1])


def to_pixels(image: Image.Image) -> np.ndarray:
    """(H, W, 1) if the picture is grey, however it is stored, and otherwise (H, W, 3)."""
    pixels = np.atleast_3d(np.asarray(image))
    return pixels if image.mode == "L" or (pixels != pixels[..., :1]).any() else pixels[..., :1]
