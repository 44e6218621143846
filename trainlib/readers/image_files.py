"""Open any ordinary image the way a viewer shows it: upright, 8 bits, grey or RGB."""

import io
import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from trainlib.errors import UserError

FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
IMAGE_SUFFIXES = (*FRAME_SUFFIXES, ".jfif", ".gif", ".avif", ".jp2")
RAW_SUFFIXES = (".heic", ".heif", ".dng", ".cr2", ".cr3", ".nef", ".arw")  # These cannot be read.
_MAX_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000")

# By EXIF orientation. ImageOps.exif_transpose also rewrites the other tags, and fails on odd ones.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # _MAX_PIXELS rules.
Image.init()


def read_image(
    source: str | Path | bytes, *, at_least: int | None = None, raw: bool = False
) -> Image.Image:
    """Decode an image as a viewer shows it, into an upright PIL image of mode L or RGB.

    16 bits and floats from 0 to 1 are scaled to 8 bits, and what is transparent becomes white.
    A file that cannot be used raises `UserError`, whose `__cause__` says why without naming it.

    Args:
        source: A file's path, or its bytes.
        at_least: Lets a JPEG be decoded smaller and faster, down to this many pixels on each side.
        raw: Keep the mode and the values as they are stored, as a depth map needs.
    """
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        image = _decode(file, at_least)
        return image if raw else _to_8_bits(image)
    except UserError as fault:
        name = "The image" if isinstance(source, bytes) else f"The image {source}"
        raise UserError(f"{name} {fault}.") from fault


def _decode(file: str | Path | io.BytesIO, at_least: int | None) -> Image.Image:
    try:
        with Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > _MAX_PIXELS:  # Known from the header alone.
                raise Image.DecompressionBombError
            if at_least:
                image.draft(None, (at_least, at_least))
            image.load()
            turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
            return image.copy() if turn is None else image.transpose(turn)
    except Image.DecompressionBombError:
        raise UserError(f"has more than {_MAX_PIXELS:,} pixels") from None
    except FileNotFoundError:
        raise UserError("is missing") from None
    except UnidentifiedImageError:
        raise UserError("is not an image in a supported format") from None
    except Exception as error:  # A damaged file can make a decoder fail in any way.
        raise UserError(f"cannot be read ({error})") from None


def _to_8_bits(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # `convert` would clip these at 255.
        values = np.asarray(image)
        top = 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise UserError(f"has values outside 0 to {top}")
        return Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))
    try:
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode in ("L", "RGB") else image.convert("RGB")
    except ValueError as error:
        raise UserError(f"cannot be read ({error})") from None


def is_image_name(name: str) -> bool:
    """Also for a format that cannot be read."""
    return name.lower().endswith((*IMAGE_SUFFIXES, *RAW_SUFFIXES, ".svg", ".pdf", ".dcm", ".psd"))


def as_image(pixels: np.ndarray) -> Image.Image:
    """From uint8 (H, W, 1) or (H, W, 3)."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def to_pixels(image: Image.Image) -> np.ndarray:
    """(H, W, 1) if the picture is grey, however it is stored, and otherwise (H, W, 3)."""
    pixels = np.atleast_3d(np.asarray(image))
    return pixels if image.mode == "L" or (pixels != pixels[..., :1]).any() else pixels[..., :1]
