"""Target frames, each with the views that it is redrawn from, and their augmentation."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from trainlib import read_image
from trainlib.readers.recordings import Recording, as_pixels, read_frame, true_depth

_MOST_PIXELS_KEPT = 2**16  # Only frames up to this size stay in memory once they are decoded.


@dataclass
class Views:
    """A dataset. A target's source frames come from its own recording, and so its own split."""

    targets: list[tuple[Recording, int]]
    size: tuple[int, int]
    video: bool
    stereo: bool
    gap: int
    flip: bool = False
    zoom: float = 1.0
    tint: float = 0.0
    truth_size: tuple[int, ...] | None = None  # With None, true depth is never read.
    disparity_scale: float = 1.0
    content_hash: str | None = None  # None for the rendered scene.
    root: Path | None = None  # In mode predict, a frame's "name" is its path from here.

    def __len__(self) -> int:
        return len(self.targets)

    def _pixels(self, image: Any) -> Tensor:
        if isinstance(image, Tensor):
            return image / 255
        if self.size[0] * self.size[1] <= _MOST_PIXELS_KEPT:
            return read_frame(image, self.size) / 255
        return as_pixels(read_image(image), self.size) / 255

    def neighbours(self, recording: Recording, at: int) -> list[int]:
        """The places of the one or two frames that this one is redrawn from."""
        count = len(recording.frames)
        near = [i for i in (at - self.gap, at + self.gap) if 0 <= i < count]
        return near or [0 if at else count - 1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        recording, at = self.targets[index]
        frames, frame = recording.frames, recording.frames[at]
        camera, baseline = torch.tensor(recording.camera), recording.baseline
        images = {"image": self._pixels(frame.image)}
        for_pose = {}
        if self.video:  # At an end, the one neighbour serves twice.
            near = self.neighbours(recording, at)
            images["neighbours"] = torch.stack(
                [self._pixels(frames[near[i]].image) for i in (0, -1)]
            )
            for_pose["is_later"] = torch.tensor([near[0] > at, near[-1] > at])
        if self.stereo:
            images["partner"] = self._pixels(frame.right)
        if self.flip and random.random() < 0.5:
            images = {name: pixels.flip(-1) for name, pixels in images.items()}
            camera[2], baseline = 1 - camera[2], -baseline
        if self.video:  # For the pose net: a zoom would hide from it how far things have moved.
            for_pose["whole"] = torch.cat([images["image"][None], images["neighbours"]])
        if self.zoom > 1:
            images, camera = zoom_in(images, camera, random.uniform(1, self.zoom))
        name = str(frame.image) if isinstance(frame.image, Path) else f"{recording.name}/{index}"
        view = {
            **images,
            **for_pose,
            "camera": camera,
            "baseline": torch.tensor(baseline),
            "file": name,
        }
        if self.root:
            view["name"] = str(Path(name).relative_to(self.root))
        gains = 1 + self.tint * (torch.rand(3, 1, 1) + torch.rand(()) - 1)
        view["input"] = (images["image"] * gains).clamp(0, 1)  # The loss compares the true colours.
        if self.truth_size:
            truth = true_depth(frame, recording, self.disparity_scale)
            assert truth is not None
            truth = F.interpolate(truth[None, None], self.truth_size, mode="nearest-exact")
            view["depth"] = truth[0, 0]
        return view


@dataclass
class Photos:
    """A dataset for mode predict. Each photo is scaled to `size`, whatever its proportions."""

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


def zoom_in(
    images: dict[str, Tensor], camera: Tensor, factor: float
) -> tuple[dict[str, Tensor], Tensor]:
    """The same random part of each image, enlarged, and the camera that would see just that."""
    height, width = size = images["image"].shape[-2:]
    h, w = round(height / factor), round(width / factor)
    top, left = random.randint(0, height - h), random.randint(0, width - w)
    parts = {
        name: F.interpolate(
            pixels[..., top : top + h, left : left + w].reshape(1, -1, h, w), size, mode="bilinear"
        ).view(pixels.shape)
        for name, pixels in images.items()
    }
    corner = torch.tensor([0, 0, left / width, top / height])
    return parts, (camera - corner) * torch.tensor([width / w, height / h] * 2)
