import numpy as np
import pytest
import torch
from PIL import Image

from tests.recipes.images.photos import class_folders, everything, load, photo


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
