"""`data.eval_crop`: outside training, cut out the middle of each photo, as ImageNet's scores do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from trainlib import UserError

from .models import import_extra

Crop = Callable[[Image.Image], np.ndarray]  # To uint8 (H, W) or (H, W, 3).


def build_crop(setting: float | str, size: tuple[int, int]) -> Crop:
    """From the share of the shorter side that is kept, or from a timm model's name."""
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
