"""Augmentation. All but `crop` and `policy` work on a whole batch at once."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from trainlib import UserError

from .batch import Pixels
from .models import import_extra
from .reading.pixels import as_image, fit


@dataclass
class Augment:
    """The settings of `data` that are of the same names. The defaults change nothing."""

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
            self._apply_policy(Image.new("RGB", (8, 8)))  # So that a wrong name fails now.

    @property
    def is_by_image(self) -> bool:
        return self.crop < 1 or bool(self.policy)

    @cached_property
    def _apply_policy(self) -> Callable[[Image.Image], Any]:
        names = {
            "randaugment": "RandAugment",
            "trivialaugment": "TrivialAugmentWide",
            "autoaugment": "AutoAugment",
            "augmix": "AugMix",
        }
        policy = str(self.policy).lower()
        if policy in names:
            transform = getattr(import_extra("torchvision.transforms.v2"), names[policy])()
        elif policy.startswith("rand-"):
            try:
                transform = import_extra("timm.data").rand_augment_transform(
                    policy, {"translate_pct": 0.45}
                )
            except (AssertionError, ValueError):
                raise UserError(f"data.policy: timm cannot read '{policy}'.") from None
        else:
            raise UserError(
                f"data.policy must be {', '.join(names)}, or timm's like rand-m9-mstd0.5."
            )
        return transform  # type: ignore[no-any-return]

    def one_image(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        if self.crop < 1:
            image = image.resize(size[::-1], box=self._crop_box(image.height, image.width, size))
        image = fit(image, size)
        return self._apply_policy(image.convert("RGB")) if self.policy else image

    def one_copy(self, pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """The same for a resized copy, uint8 (H, W, C). torch resizes several times as fast."""
        left, top, right, bottom = self._crop_box(pixels.shape[0], pixels.shape[1], size)
        pixels = pixels[_whole_pixels(top, bottom), _whole_pixels(left, right)]
        if pixels.shape[:2] != size:
            part = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)  # (1, C, H, W)
            part = nn.functional.interpolate(part, size, mode="bicubic", antialias=True)
            pixels = part[0].permute(1, 2, 0).numpy()
        if self.policy:
            return np.asarray(self._apply_policy(as_image(pixels).convert("RGB")))
        return pixels

    def _crop_box(
        self, full_height: int, full_width: int, size: tuple[int, int]
    ) -> tuple[float, float, float, float]:
        """Left, top, right and bottom of the largest centred part with the proportions of `size`.

        With `crop`, it is a random part instead, of at least that share of the largest.
        """
        scale, stretch = min(full_height / size[0], full_width / size[1]), 1.0
        if self.crop < 1:
            scale *= random.uniform(self.crop, 1) ** 0.5
            stretch = (4 / 3) ** random.uniform(-0.5, 0.5)
        height = min(size[0] * scale / stretch, full_height)
        width = min(size[1] * scale * stretch, full_width)
        if self.crop < 1:
            top, left = (
                random.uniform(0, full_height - height),
                random.uniform(0, full_width - width),
            )
        else:
            top, left = (full_height - height) / 2, (full_width - width) / 2
        return left, top, min(left + width, full_width), min(top + height, full_height)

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

    def mix(self, pixels: Tensor, labels: Tensor, classes: int) -> tuple[Pixels, Tensor]:
        """Draw how each image (B, H, W, C) is mixed with its neighbour, and give the targets.

        Mixup (Zhang et al. 2018) blends them, and cutmix (Yun et al. 2019) pastes in a box. With
        both set, each batch gets one of them. The targets then become probabilities.
        """
        if not (self.mixup or self.cutmix):
            return Pixels(pixels), labels
        cut = bool(self.cutmix) and (not self.mixup or random.random() < 0.5)
        alpha, (count, height, width, _) = self.cutmix if cut else self.mixup, pixels.shape
        mask = torch.tensor([random.betavariate(alpha, alpha) for _ in range(count)])[:, None, None]
        if cut:
            mask = _boxes(mask.flatten(), torch.ones(count), height, width)
        targets = nn.functional.one_hot(labels, classes).float()
        targets = targets.lerp(targets.roll(1, 0), mask.float().mean((1, 2))[:, None])
        return Pixels(pixels, pixels.roll(1, 0), mask), targets


def _whole_pixels(start: float, stop: float) -> slice:
    """At least one, however thin the image is."""
    end = max(round(stop), 1)
    return slice(min(round(start), end - 1), end)


def _boxes(area: Tensor, aspect: Tensor, height: int, width: int) -> Tensor:
    """A mask (B, H, W) of one box in each image, at a random place, with that share of its area."""
    inside = []
    for side, share in ((height, (area * aspect).sqrt()), (width, (area / aspect).sqrt())):
        length = (share.clamp(max=1) * side).round()[:, None]
        start = (torch.rand_like(length) * (side - length + 1)).floor()
        inside.append((torch.arange(side) >= start) & (torch.arange(side) < start + length))
    return inside[0][:, :, None] & inside[1][:, None, :]
