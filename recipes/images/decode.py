"""Open any ordinary image the way a viewer shows it: upright, 8 bits, grey or RGB."""

import io
import warnings
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000")
SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".ppm",
    ".pgm",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".jp2",
)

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

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS rules.
Image.init()


class BadImage(Exception):
    """Its message completes a sentence about the file."""


def open_image(cell: dict[str, Any], at_least: int | None = None) -> Image.Image:
    """`cell` holds "bytes" or a "path". A JPEG may come smaller, but `at_least` on each side."""
    source = io.BytesIO(cell["bytes"]) if cell.get("bytes") else cell.get("path") or ""
    too_large = BadImage(f"has more than {MAX_PIXELS:,} pixels")
    try:
        with Image.open(source, formats=[name for name in FORMATS if name in Image.OPEN]) as file:
            if file.width * file.height > MAX_PIXELS:  # Known from the header alone.
                raise too_large
            if at_least:
                file.draft(None, (at_least, at_least))
            file.load()
            turn = _TURNS.get(file.getexif().get(ExifTags.Base.Orientation, 1))
            return _to_8_bits(file.copy() if turn is None else file.transpose(turn))
    except Image.DecompressionBombError:
        raise too_large from None
    except FileNotFoundError:
        raise BadImage("is missing") from None
    except UnidentifiedImageError:
        raise BadImage("is not an image in a supported format") from None
    except BadImage:
        raise
    except Exception as error:  # A damaged file can make a decoder fail in any way.
        raise BadImage(f"cannot be read ({error})") from None


def _to_8_bits(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # `convert` would clip these at 255.
        values, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise BadImage(f"has values outside 0 to {top}")
        return Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def fit(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """The largest centred part with the proportions of (height, width), at that size."""
    return image if image.size == size[::-1] else ImageOps.fit(image, size[::-1])


def to_pixels(image: Image.Image) -> np.ndarray:
    """(H, W, 1) if the picture is grey, however it is stored, and otherwise (H, W, 3)."""
    pixels = np.atleast_3d(np.asarray(image))
    return pixels if image.mode == "L" or (pixels != pixels[..., :1]).any() else pixels[..., :1]
