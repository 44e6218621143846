"""`build_data`: videos as arrays of frame features, cut into shuffled clips."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from trainlib import UserError
from trainlib.readers.videos import find_videos, hash_videos, read_videos

from .simulation import SIDE, simulate

log = logging.getLogger("trainlib")

Video = TypeVar("Video")


class Clips:
    """Every run of `frames` frames, `stride` apart, that lies within one of the videos (T, D)."""

    def __init__(
        self,
        videos: Sequence[np.ndarray],
        frames: int,
        stride: int,
        picture: tuple[int, ...] | None,
        content_hash: str | None = None,
    ) -> None:
        self.videos, self.stride, self.span = videos, stride, (frames - 1) * stride + 1
        self.picture = picture  # The shape of a frame, where its features are its pixels.
        self.content_hash = content_hash  # None for simulated clips.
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
    train_hash = val_hash = None
    if path is None:
        videos = list(simulate(clips, frames))
        cut, picture = clips // 10, (SIDE, SIDE)
        train, val, stride = videos[cut:], videos[:cut], 1
    else:
        files = find_videos(Path(path).expanduser())
        videos, picture = read_videos(files, size)
        holdout = holdout or ("videos" if len(videos) > 1 else "stretch")
        if holdout == "videos":
            train, val = _hold_out_videos(videos)
            train_hash, val_hash = map(hash_videos, _hold_out_videos(files))
        elif holdout == "stretch":
            train, val = ([np.split(v, [len(v) * 4 // 5])[i] for v in videos] for i in (0, 1))
            train_hash = val_hash = hash_videos(files)
        else:
            train, val = ([v[first::2] for v in videos] for first in (0, 1))
            train_hash = val_hash = hash_videos(files)
            stride = -(-stride // 2)
    data = {
        "train": Clips(train, frames, stride, picture, train_hash),
        "val": Clips(val, frames, stride, picture, val_hash),
    }
    for name, split in data.items():
        if not len(split):
            raise UserError(
                f"No clip of {split.span} frames fits in the {name} part of {path}. Lower "
                "data.stride or data.frames, or choose another data.holdout."
            )
        if short := sum(len(video) < split.span for video in split.videos):
            log.info(f"{short} of the videos in {name} are shorter than a clip, and left out.")
    held = f"; holding out: {holdout}" if path else ", simulated"
    log.info(f"{'clips':<11}{len(data['train']):,} train, {len(data['val']):,} val{held}")
    return data


def _hold_out_videos(videos: list[Video]) -> tuple[list[Video], list[Video]]:
    """Those for training, and every fifth for validation."""
    return [video for number, video in enumerate(videos) if number % 5 != 1], videos[1::5]
