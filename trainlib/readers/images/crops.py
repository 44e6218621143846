"""Cut a part out of an image, and bring it to the model's size (height, width)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from trainlib.errors import UserError
from trainlib.readers.extras import import_extra

Crop = Callable[[Image.Image], np.ndarray]  # To uint8 (H, W) or (H, W, 3).


def crop_and_resize(
    pixels: np.ndarray,
    size: tuple[int, int],
    area: float = 1.0,
    stretch: float = 1.0,
    place: tuple[float, float] = (0.5, 0.5),
) -> np.ndarray:
    """uint8 (H, W, C). By default, the largest centred part that has the proportions of `size`.

    The part has the share `area` of that one, and is `stretch` times as wide and as flat. Its
    `place` runs from (0, 0) at the top left to (1, 1) at the bottom right.
    """
    scale = min(pixels.shape[0] / size[0], pixels.shape[1] / size[1]) * area**0.5
    rows = _span(pixels.shape[0], size[0] * scale / stretch, place[0])
    pixels = pixels[rows, _span(pixels.shape[1], size[1] * scale * stretch, place[1])]
    if pixels.shape[:2] == size:
        return pixels
    part = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)  # (1, C, H, W). PIL would be slower.
    part = torch.nn.functional.interpolate(part, size, mode="bicubic", antialias=True)
    return part[0].permute(1, 2, 0).numpy()


def _span(side: int, length: float, place: float) -> slice:
    """At least one pixel, however thin the image is."""
    start = place * max(side - length, 0)
    stop = max(round(min(start + length, side)), 1)
    return slice(min(round(start), stop - 1), stop)


def fit(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    """The largest centred part with the proportions of (height, width), at that size."""
    return image if image.size == size[::-1] else ImageOps.fit(image, size[::-1])


def build_centre_crop(setting: float | str, size: tuple[int, int]) -> Crop:
    """For `data.eval_crop`: the share of the shorter side that is kept, or a timm model's name."""
    if not isinstance(setting, str):
        if not 0 < setting <= 1:
            raise UserError(f"data.eval_crop must be above 0 and at most 1, not {setting}.")
        return partial(_cut_middle, size, setting)
    timm, name = import_extra("timm"), setting.removeprefix("timm/")
    try:
        own = timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        raise UserError(
            f"data.eval_crop must be a share such as 0.875, or one of timm's models, not '{name}'."
        ) from None
    transform = import_extra("timm.data").create_transform(
        (3, *size),
        interpolation=own.interpolation,
        crop_pct=own.crop_pct,
        crop_mode=own.crop_mode,
        mean=own.mean,  # The colour of a border.
        use_prefetcher=True,  # So that it leaves the pixels as uint8.
    )
    return partial(_apply_timms, transform)


def _cut_middle(size: tuple[int, int], share: float, image: Image.Image) -> np.ndarray:
    """For 224 and 0.875, the pixels of torchvision's Resize(256) and CenterCrop(224)."""
    least_height, least_width = (int(side / share) for side in size)
    if least_height * image.width >= least_width * image.height:
        height, width = least_height, least_height * image.width // image.height
    else:
        height, width = least_width * image.height // image.width, least_width
    top, left = round((height - size[0]) / 2), round((width - size[1]) / 2)
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    return pixels[top : top + size[0], left : left + size[1]]


def _apply_timms(transform: Any, image: Image.Image) -> np.ndarray:
    return np.asarray(transform(image.convert("RGB"))).transpose(1, 2, 0)
