import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from recipes.images.decode import BadImage, open_image, to_pixels
from tests.recipes.images.photos import class_folders, everything, load, photo

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
COLOUR = np.stack([GREY, GREY[::-1], 255 - GREY], axis=2)


def reopened(image, kind="PNG", **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return to_pixels(open_image({"bytes": stream.getvalue()})).squeeze().tolist()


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
    with pytest.raises(BadImage, match="more than 150,000,000 pixels"):
        open_image({"bytes": png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]})


@pytest.mark.parametrize("size", [None, 80])
def test_mixed_sizes_and_modes_give_one_shape_cached_or_not(size):
    class_folders("photos", 2)
    photo("photos/bus/wide.png", size=(300, 100))
    wide = np.zeros((100, 300), np.uint8)
    wide[:, 80:220] = 255
    Image.fromarray(wide).save("photos/bus/a.png")
    batches = [everything(images) for images in load("photos", size=size).values()]
    images = {
        file: image
        for batch in batches
        for file, image in zip(batch["file"], batch["image"], strict=True)
    }
    assert len(images) == 8 and {image.shape for image in images.values()} == {
        (3, size or 64, size or 64)
    }
    assert torch.all(images["bus/a.png"] == 1)  # Its middle is cut out, not squeezed.
