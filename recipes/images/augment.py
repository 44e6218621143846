"""Augmentation. All but `crop` and `policy` work on a whole batch at once."""

import random
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from trainlib import UserError
from trainlib.readers.extras import import_extra
from trainlib.readers.images.crops import crop_and_resize

_TORCHVISION_POLICIES = {
    "randaugment": "RandAugment",
    "trivialaugment": "TrivialAugmentWide",
    "autoaugment": "AutoAugment",
    "augmix": "AugMix",
}


@dataclass
class Augment:
    """The dataset calls `one_image` if `is_by_image`, and then `batch` and `draw_mix`."""

    crop: float = 1.0
    shift: int = 0
    flip: bool = False
    erase: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    policy: str | None = None

    def __post_init__(self) -> None:
        if not (0 < self.crop <= 1 and 0 <= self.erase <= 1):
            raise UserError("data.crop must be above 0 and at most 1, and data.erase from 0 to 1.")
        if min(self.shift, self.mixup, self.cutmix) < 0:
            raise UserError("data.shift, data.mixup and data.cutmix must not be negative.")
        if self.policy:
            _build_policy(self.policy)  # So that a wrong name fails now.

    @property
    def is_by_image(self) -> bool:
        return self.crop < 1 or bool(self.policy)

    def one_image(self, pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """From uint8 (H, W, C) of any size to `size`, with a random crop and the policy."""
        area, stretch, place = 1.0, 1.0, (0.5, 0.5)
        if self.crop < 1:
            area, stretch = random.uniform(self.crop, 1), (4 / 3) ** random.uniform(-0.5, 0.5)
            place = random.random(), random.random()
        pixels = crop_and_resize(pixels, size, area, stretch, place)
        if self.policy:
            colours = Image.fromarray(np.broadcast_to(pixels, (*size, 3)))
            return np.asarray(_build_policy(self.policy)(colours))
        return pixels

    def batch(self, pixels: Tensor) -> Tensor:
        """uint8 (B, H, W, C), shifted, flipped and erased, each image in its own way."""
        count, height, width, _ = pixels.shape
        if shift := self.shift:
            padded = nn.functional.pad(pixels, (0, 0, shift, shift, shift, shift))
            windows = padded.unfold(1, height, 1).unfold(2, width, 1)  # (B, Y, X, C, H, W)
            down, right = torch.randint(2 * shift + 1, (2, count))
            pixels = windows[torch.arange(count), down, right].permute(0, 2, 3, 1)
        if self.flip:
            stays, flipped = (torch.rand(count) >= 0.5).numpy(), pixels.flip(2)
            flipped.numpy()[stays] = pixels.numpy()[stays]  # torch takes five times as long.
            pixels = flipped
        if self.erase:  # Zhong et al. 2017: a box of 2% to a third of the area becomes noise.
            area = torch.empty(count).uniform_(0.02, 1 / 3) * (torch.rand(count) < self.erase)
            boxes = _boxes(area, torch.empty(count).uniform_(-1.1, 1.1).exp(), height, width)
            pixels = torch.where(boxes[..., None], torch.randint_like(pixels, 256), pixels)
        return pixels

    def draw_mix(
        self, size: tuple[int, int], labels: Tensor, classes: int
    ) -> tuple[Tensor | None, Tensor]:
        """How much of its neighbour each image gets, if any, and the targets that follow.

        Mixup (Zhang et al. 2018) blends them, and cutmix (Yun et al. 2019) pastes in a box. With
        both set, each batch gets one of them.
        """
        if not (self.mixup or self.cutmix):
            return None, labels
        cut = bool(self.cutmix) and (not self.mixup or random.random() < 0.5)
        alpha, count = self.cutmix if cut else self.mixup, len(labels)
        mask = torch.tensor([random.betavariate(alpha, alpha) for _ in range(count)])[:, None, None]
        if cut:
            mask = _boxes(mask.flatten(), torch.ones(count), *size)
        targets = nn.functional.one_hot(labels, classes).float()
        return mask, targets.lerp(targets.roll(1, 0), mask.float().mean((1, 2))[:, None])


@cache
def _build_policy(name: str) -> Any:
    if kind := _TORCHVISION_POLICIES.get(name.lower()):
        return getattr(import_extra("torchvision.transforms.v2"), kind)()
    with suppress(AssertionError, ValueError):  # This is how timm refuses a name.
        timm_data = import_extra("timm.data")
        return timm_data.rand_augment_transform(name.lower(), {"translate_pct": 0.45})
    choices = ", ".join(_TORCHVISION_POLICIES)
    raise UserError(f"data.policy must be {choices}, or like rand-m9-mstd0.5, and not '{name}'.")


def _boxes(area: Tensor, aspect: Tensor, height: int, width: int) -> Tensor:
    """A mask (B, H, W) of one box in each image, at a random place, with that share of its area."""
    inside = []
    for side, share in ((height, (area * aspect).sqrt()), (width, (area / aspect).sqrt())):
        length = (share.clamp(max=1) * side).round()[:, None]
        start = (torch.rand_like(length) * (side - length + 1)).floor()
        inside.append((torch.arange(side) >= start) & (torch.arange(side) < start + length))
    return inside[0][:, :, None] & inside[1][:, None, :]
