import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import trainlib as tl
from trainlib.readers.image_files import to_pixels

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
COLOUR = np.stack([GREY, GREY[::-1], 255 - GREY], axis=2)


def reopened(image, kind="PNG", **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return to_pixels(tl.read_image(stream.getvalue())).squeeze().tolist()


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA"])
def test_grey_is_grey_however_it_is_stored(mode):
    assert reopened(Image.fromarray(GREY).convert(mode)) == GREY.tolist()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled_not_clipped(kind):
    assert reopened(Image.fromarray(GREY.astype(np.uint16) * 257), kind) == GREY.tolist()


def test_cmyk_and_palettes_keep_their_colours():
    image = Image.fromarray(COLOUR)
    assert (
        reopened(image.convert("CMYK"), "TIFF")
        == reopened(image.quantize(), "GIF")
        == COLOUR.tolist()
    )


def test_one_coloured_pixel_makes_three_channels():
    assert to_pixels(Image.new("RGB", (3, 2), (7, 7, 7))).shape == (2, 3, 1)
    assert to_pixels(Image.new("RGB", (3, 2), (7, 7, 8))).shape == (2, 3, 3)


def test_what_is_transparent_is_white():
    assert (
        reopened(Image.new("RGBA", (1, 1), (9, 0, 0, 0)))
        == reopened(Image.new("P", (1, 1)), transparency=0)
        == 255
    )


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(orientation, kind):
    (exif := Image.Exif())[0x0112] = orientation
    (image := Image.fromarray(COLOUR)).info["exif"] = exif.tobytes()
    assert reopened(image, kind, exif=exif) == np.asarray(ImageOps.exif_transpose(image)).tolist()


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(side):
    Image.new("L", (1, 1)).save(stream := io.BytesIO(), "PNG")
    png = stream.getvalue()
    header = b"IHDR" + struct.pack(">2I", side, side) + png[24:29]
    with pytest.raises(tl.UserError, match="more than 150,000,000 pixels"):
        tl.read_image(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])


def test_raw_values_are_not_scaled():
    Image.fromarray(depths := GREY.astype(np.uint16) * 100).save("depth.png")
    assert np.asarray(tl.read_image("depth.png", raw=True)).tolist() == depths.tolist()


def test_an_error_names_the_file_and_its_cause_does_not():
    with pytest.raises(tl.UserError, match="The image gone.png is missing.") as caught:
        tl.read_image("gone.png")
    assert str(caught.value.__cause__) == "is missing"
