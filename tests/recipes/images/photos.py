"""Small sets of photos, and what the recipe makes of them."""

from pathlib import Path

import numpy as np
from PIL import Image

from recipes.images import build_data

COLOURS = {"bus": (200, 30, 30), "test_tube": (30, 200, 30), "train": (30, 30, 200)}


def photo(path, colour=(9, 9, 90), size=(8, 8)):
    """Its noise follows from the digits of its name."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(int("0" + "".join(filter(str.isdigit, Path(path).stem))))
    pixels = noise.integers(0, 30, (*size[::-1], 3)) + colour
    Image.fromarray(pixels.astype(np.uint8)).save(path, "PNG")


def class_folders(root, count=4, classes=COLOURS, size=(8, 8)):
    """No two images are identical, unless their classes and their splits have the same names."""
    shade = {"val": 1, "tes": 2}.get(Path(root).name[:3].lower(), 0)
    for name in classes:
        colour = np.add(COLOURS.get(name, (9, 9 + 3 * (ord(name[-1]) % 50), 90)), shade)
        for number in range(count):
            photo(f"{root}/{name}/test_{number}.png", colour, size)
    return str(root)


def load(path, **options):
    return build_data({}, "train", str(path), **options)


def everything(images):
    return images.__getitems__(list(range(len(images))))


def files(images):
    return everything(images)["file"]


def content(data):
    """Each split's classes and pixels, whatever the files are called."""
    result = {}
    for split, images in data.items():
        batch = everything(images)
        names = [images.info["classes"][label] for label in batch["label"]]
        result[split] = sorted(zip(names, batch["image"].flatten(1).tolist(), strict=True))
    return result
