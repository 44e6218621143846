"""Mode predict: photos with no calibration, and the files that are written for each."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from trainlib import UserError, read_image
from trainlib.readers.recordings import as_pixels


@dataclass
class Photos:
    """A dataset. Each photo is scaled to `size`, whatever its proportions."""

    files: list[Path]
    root: Path  # A photo's "name" is its path from here.
    size: tuple[int, int]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        file = self.files[index]
        image = as_pixels(read_image(file), self.size) / 255
        name = file.absolute().relative_to(self.root.absolute())
        return {"image": image, "file": str(file), "name": str(name)}


def write_depth(disparity: Tensor, photo: Path, stem: Path) -> tuple[Path, Path]:
    """An inverse depth (h, w) becomes a depth map and a coloured picture, at the photo's size."""
    from matplotlib import colormaps  # It is slow to import.

    size = read_image(photo).size[::-1] if photo.is_file() else disparity.shape
    nearness = F.interpolate(disparity[None, None], size, mode="bilinear")[0, 0].numpy()
    low, high = np.percentile(disparity.numpy(), [0, 95])
    colours = colormaps["magma"]((nearness - low) / max(high - low, 1e-9), bytes=True)
    depth_file, picture_file = Path(f"{stem}.depth.npy"), Path(f"{stem}.depth.png")
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        np.save(depth_file, 1 / nearness)
        Image.fromarray(colours[..., :3]).save(picture_file)
    except OSError as error:
        raise UserError(f"Cannot write the depth of {photo} to {stem.parent}: {error}") from None
    return depth_file, picture_file
