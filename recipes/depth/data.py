"""`build_data`: target frames, each with the views that it is redrawn from."""

import hashlib
import json
import logging
import random
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from trainlib import UserError, hash_files

from .folders import Recording, find_recordings, read_frame, true_depth
from .scene import rendered_recording

log = logging.getLogger("trainlib")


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

    def __len__(self) -> int:
        return len(self.targets)

    def _pixels(self, image: Any) -> Tensor:
        return (read_frame(image, self.size) if isinstance(image, Path) else image) / 255

    def __getitem__(self, index: int) -> dict[str, Any]:
        recording, at = self.targets[index]
        frames, frame = recording.frames, recording.frames[at]
        camera, baseline = torch.tensor(recording.camera), recording.baseline
        images = {"image": self._pixels(frame.image)}
        whole = {}
        if self.video:  # At an end, the one neighbour serves twice.
            near = [i for i in (at - self.gap, at + self.gap) if 0 <= i < len(frames)]
            near = near or [0 if at else len(frames) - 1]
            images["neighbours"] = torch.stack(
                [self._pixels(frames[near[i]].image) for i in (0, -1)]
            )
        if self.stereo:
            images["partner"] = self._pixels(frame.right)
        if self.flip and random.random() < 0.5:
            images = {name: pixels.flip(-1) for name, pixels in images.items()}
            camera[2], baseline = 1 - camera[2], -baseline
        if self.video:  # For the pose net: a zoom would hide from it how far things have moved.
            whole["whole"] = torch.cat([images["image"][None], images["neighbours"]])
        if self.zoom > 1:
            images, camera = zoom_in(images, camera, random.uniform(1, self.zoom))
        name = str(frame.image) if isinstance(frame.image, Path) else f"{recording.name}/{index}"
        view = {
            **images,
            **whole,
            "camera": camera,
            "baseline": torch.tensor(baseline),
            "file": name,
        }
        gains = 1 + self.tint * (torch.rand(3, 1, 1) + torch.rand(()) - 1)
        view["input"] = (images["image"] * gains).clamp(0, 1)  # The loss compares the true colours.
        if self.truth_size:
            truth = true_depth(frame, recording, self.disparity_scale)
            assert truth is not None
            view["depth"] = F.interpolate(truth[None, None], self.truth_size, mode="nearest-exact")[
                0, 0
            ]
        return view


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


def hold_out(recordings: list[Recording], block: int) -> tuple[list[Recording], list[Recording]]:
    """Every fifth block of a video's frames, and every fifth scene of lone pairs.

    Scenes that differ only by a number, like Cloth1 and Cloth2, stay on one side.
    """
    scenes = {r.name: r.name.rstrip("0123456789") for r in recordings if len(r.frames) == 1}
    scenes = scenes if len(set(scenes.values())) >= 3 else {name: name for name in scenes}
    numbers = {scene: n for n, scene in enumerate(dict.fromkeys(scenes.values()))}
    train: list[Recording] = []
    val: list[Recording] = []
    for recording in recordings:
        frames = recording.frames
        if len(frames) == 1:
            (val if numbers[scenes[recording.name]] % 5 == 2 else train).append(recording)
            continue
        for is_held, run in groupby(range(len(frames)), lambda at: at // block % 5 == 2):
            (val if is_held else train).append(replace(recording, frames=[frames[i] for i in run]))
    return train, val


def build_data(
    run_mode: str,
    path: str | None = None,  # Default: a rendered scene.
    val_path: str | None = None,  # Default: a part of `path` is held out.
    size: tuple[int, int] = (48, 64),  # Height and width.
    video: bool = True,  # Redraw a frame from its neighbours in time.
    stereo: bool = False,  # Redraw it from the right camera.
    gap: int = 5,  # How many frames away the neighbours are.
    block: int = 25,  # Of a video, every fifth block of this many frames is held out.
    flip: bool = False,
    tint: float = 0.0,  # The depth net sees each colour scaled by up to this share.
    zoom: float = 1.0,  # Train on random parts, enlarged by up to this factor.
    disparity_scale: float = 1.0,  # A disparity file's value for one pixel.
) -> dict[str, Views]:
    if not (video or stereo):
        raise UserError("Turn on data.video, data.stereo or both.")
    if min(size) < 32 or zoom < 1 or min(gap, block - 1, disparity_scale) <= 0:
        raise UserError(
            "data needs size >= 32, gap and zoom >= 1, block >= 2, disparity_scale > 0."
        )
    read_frame.cache_clear()
    recordings = _read(path) if path else [rendered_recording(size)]
    if run_mode == "predict":  # Of every frame, from that frame alone.
        targets = [(r, at) for r in recordings for at in range(len(r.frames))]
        frames = Views(targets, size, False, False, gap)
        return {"val": replace(frames, content_hash=_hash_content(frames))}
    train, val = (recordings, _read(val_path)) if val_path else hold_out(recordings, block)
    if not val:
        raise UserError(f"{path} is too small to hold a part out. Set data.val_path or data.block.")
    for recording in (*recordings, *(val if val_path else ())):
        _check(recording, size, video, stereo)

    def views(part: list[Recording]) -> Views:
        targets = [(r, at) for r in part for at in range(len(r.frames))]
        return Views(targets, size, video, stereo, gap, disparity_scale=disparity_scale)

    data = {"train": replace(views(train), flip=flip, zoom=zoom, tint=tint), "val": views(val)}
    _keep_scored(data["val"])
    for split in data.values():
        split.content_hash = _hash_content(split)
    log.info(f"{'frames':<11}{len(data['train']):,} train, {len(data['val']):,} val")
    return data


def _read(path: str) -> list[Recording]:
    if not (recordings := find_recordings(Path(path).expanduser())):
        raise UserError(
            f"{path} holds no video (rgb/ and calib.json) and no stereo pair (left.png, right.png)."
        )
    return recordings


def _check(recording: Recording, size: tuple[int, int], video: bool, stereo: bool) -> None:
    if video and len(recording.frames) < 2:
        raise UserError(
            f"{recording.name} has a single frame. For pairs, set data.video to false and "
            "data.stereo to true."
        )
    for frame in recording.frames:
        if stereo and frame.right is None:
            raise UserError(f"data.stereo is on, but {frame.image} has no right view.")
        for image in (frame.image, frame.right if stereo else None):
            if isinstance(image, Path):
                read_frame(image, size)  # So that a broken file is named before training.


def _keep_scored(val: Views) -> None:
    """If some frames have a true depth, validate on those."""
    scored = []
    for recording, at in val.targets:
        truth = true_depth(recording.frames[at], recording, val.disparity_scale)
        if truth is not None and (truth > 0).any():
            scored.append((recording, at))
            val.truth_size = val.truth_size or tuple(truth.shape)
    val.targets = scored or val.targets


def _hash_content(views: Views) -> str | None:
    """A checksum of the files that the split reads, the part that each plays, and the cameras."""
    files: list[Path | Tensor | None] = []
    facts: list[Any] = []
    previous = None
    for recording, at in views.targets:
        if recording is not previous:  # A frame that is no target can still be a neighbour.
            files += [frame.image for frame in recording.frames]
            facts.append([len(recording.frames), recording.camera, recording.baseline])
            previous = recording
        frame = recording.frames[at]
        facts.append(at)
        if views.stereo:
            files.append(frame.right)
        if views.truth_size and frame.depth is not None:
            files.append(frame.depth)
            facts.append({"depth_unit": recording.depth_unit})
        elif views.truth_size:
            files.append(frame.disparity)
    paths = [file for file in files if isinstance(file, Path)]
    if not paths:
        return None
    return hashlib.sha256(json.dumps([hash_files(*paths), facts]).encode()).hexdigest()[:32]
