"""From a listed image to its pixels."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from trainlib import UserError, read_image


def open_cell(cell: dict[str, Any], at_least: int | None = None) -> Image.Image:
    """`cell` holds "bytes" or a "path". A JPEG may come smaller, but `at_least` on each side."""
    return read_image(cell.get("bytes") or os.fsdecode(cell.get("path") or ""), at_least=at_least)


def checksum_of(cell: dict[str, Any]) -> bytes:
    """16 bytes that identify the image's own. It fails as `open_cell` does."""
    if cell.get("bytes"):
        return hashlib.sha256(cell["bytes"]).digest()[:16]
    path = Path(os.fsdecode(cell.get("path") or ""))
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()[:16]
    except (OSError, ValueError) as error:
        fault = (
            "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error})"
        )
        raise UserError(f"The image {path} {fault}.") from UserError(fault)


def fit(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """The largest centred part with the proportions of (height, width), at that size."""
    return image if image.size == size[::-1] else ImageOps.fit(image, size[::-1])


def as_image(pixels: np.ndarray) -> Image.Image:
    """From uint8 (H, W, 1) or (H, W, 3)."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def to_pixels(image: Image.Image) -> np.ndarray:
    """(H, W, 1) if the picture is grey, however it is stored, and otherwise (H, W, 3)."""
    pixels = np.atleast_3d(np.asarray(image))
    return pixels if image.mode == "L" or (pixels != pixels[..., :1]).any() else pixels[..., :1]
