"""`build_data`: videos as arrays of frame features, cut into shuffled clips."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from trainlib import UserError, natural_sorted, read_image

from .simulation import SIDE, simulate

log = logging.getLogger("trainlib")

_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


class Clips:
    """Every run of `frames` frames, `stride` apart, that lies within one of the videos (T, D)."""

    def __init__(
        self,
        videos: Sequence[np.ndarray],
        frames: int,
        stride: int,
        picture: tuple[int, ...] | None,
    ) -> None:
        self.videos, self.stride, self.span = videos, stride, (frames - 1) * stride + 1
        self.picture = picture  # The shape of a frame, where its features are its pixels.
        self._firsts = np.cumsum([0, *(max(len(video) - self.span + 1, 0) for video in videos)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        video = int(np.searchsorted(self._firsts, index, side="right")) - 1
        start = index - self._firsts[video]
        clip = self.videos[video][start : start + self.span : self.stride].astype(np.float32)
        position = torch.randperm(len(clip))
        return {"frames": torch.from_numpy(clip)[position], "position": position}


def build_data(
    path: str | None = None,  # Default: simulated clips.
    frames: int = 8,  # In a clip.
    stride: int = 4,  # Between a clip's frames, in frames of the video.
    holdout: Literal["videos", "stretch", "interleaved"] | None = None,
    size: tuple[int, int] = (18, 24),  # Images become features as their pixels at this size.
    clips: int = 20_000,  # How many to simulate.
) -> dict[str, Clips]:
    """Validation takes every fifth video, each video's last fifth, or its odd frames."""
    if frames < 2 or min(stride, *size) < 1 or clips < 10:
        raise UserError("data needs frames >= 2, clips >= 10, and stride and size above 0.")
    picture: tuple[int, ...] | None
    if path is None:
        videos = list(simulate(clips, frames))
        cut, picture = clips // 10, (SIDE, SIDE)
        train, val, stride = videos[cut:], videos[:cut], 1
    else:
        videos, picture = read_videos(Path(path).expanduser(), size)
        holdout = holdout or ("videos" if len(videos) > 1 else "stretch")
        if holdout == "videos":
            train, val = [v for n, v in enumerate(videos) if n % 5 != 1], videos[1::5]
        elif holdout == "stretch":
            train, val = ([np.split(v, [len(v) * 4 // 5])[i] for v in videos] for i in (0, 1))
        else:
            train, val, stride = (
                [v[::2] for v in videos],
                [v[1::2] for v in videos],
                -(-stride // 2),
            )
    data = {
        "train": Clips(train, frames, stride, picture),
        "val": Clips(val, frames, stride, picture),
    }
    for name, split in data.items():
        if not len(split):
            raise UserError(
                f"No clip of {split.span} frames fits in the {name} part of {path}. Lower "
                "data.stride or data.frames, or choose another data.holdout."
            )
        if short := sum(len(video) < split.span for video in split.videos):
            log.warning(f"{short} of the videos in {name} are shorter than a clip, and left out.")
    held = f"; holding out: {holdout}" if path else ", simulated"
    log.info(f"{'clips':<11}{len(data['train']):,} train, {len(data['val']):,} val{held}")
    return data


def read_videos(
    root: Path, size: tuple[int, int]
) -> tuple[list[np.ndarray], tuple[int, ...] | None]:
    """Each .npy file is a video, and so is each folder of images. 2.png comes before 10.png."""
    if not root.exists():
        raise UserError(f"{root} does not exist.")
    found = natural_sorted(
        file
        for file in ([root] if root.is_file() else root.rglob("*"))
        if not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(root).parts)
    )
    images = [file for file in found if file.suffix.lower() in _IMAGES]
    parents = {file.parent for file in images}
    homes = {parent for parent in parents if parent.name.lower() in ("rgb", "left", "images")}
    above = {home.parent for home in homes}
    if beside := {parent for parent in parents - homes if parent.parent in above}:
        log.warning(
            f"Left out, as it lies beside a folder of frames: {', '.join(map(str, sorted(beside)))}"
        )
    images = [file for file in images if file.parent not in beside]
    arrays = [file for file in found if file.suffix.lower() == ".npy"]
    if arrays and images:
        raise UserError(
            f"{root} holds both features ({arrays[0]}) and images ({images[0]}). "
            "Point data.path at a folder with one kind."
        )
    if arrays:
        videos = [_read_features(file) for file in arrays]
        for file, video in zip(arrays, videos, strict=True):
            if video.shape[1] != videos[0].shape[1]:
                raise UserError(
                    f"{file} has {video.shape[1]} features, but {arrays[0]} {videos[0].shape[1]}."
                )
        return videos, None
    folders: dict[Path, list[np.ndarray]] = {}
    for file in images:
        folders.setdefault(file.parent, []).append(_read_pixels(file, size))
    if not folders:
        raise UserError(f"{root} holds no .npy files and no images.")
    return [np.stack(frames) for frames in folders.values()], (*size, 3)


def _read_features(file: Path) -> np.ndarray:
    try:
        video: np.ndarray = np.load(file)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot read {file}: {error}") from None
    if video.ndim < 2 or not video.size or video.dtype.kind not in "biuf":
        raise UserError(f"{file} must hold numbers, with a row for each frame, not {video.shape}.")
    if not np.isfinite(video).all():
        raise UserError(f"{file} holds NaN or infinite features.")
    return video.reshape(len(video), -1)


def _read_pixels(file: Path, size: tuple[int, int]) -> np.ndarray:
    pixels = np.asarray(read_image(file).convert("RGB").resize(size[::-1]), dtype=np.float32)
    return pixels.ravel() / 127.5 - 1
