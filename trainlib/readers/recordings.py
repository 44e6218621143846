"""Videos, stereo pairs and photos in folders, with their calibrations and true depths."""

import json
import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trainlib.errors import UserError
from trainlib.readers.files import entries, walk
from trainlib.readers.image_files import FRAME_SUFFIXES, IMAGE_SUFFIXES, RAW_SUFFIXES, read_image
from trainlib.readers.names import natural_sorted

log = logging.getLogger("trainlib")


@dataclass
class Frame:
    """Files, or tensors for a rendered scene."""

    image: Path | Tensor
    right: Path | Tensor | None = None  # The stereo partner. With a baseline below 0, it is left.
    depth: Path | Tensor | None = None
    disparity: Path | None = None


@dataclass
class Recording:
    """A video, or a lone stereo pair."""

    name: str
    frames: Any  # A list of them, or KITTI's, which are made when they are asked for.
    # fx, fy, cx and cy, as shares of the image's width and height.
    camera: tuple[float, float, float, float] = (1.0, 1.0, 0.5, 0.5)
    baseline: float = 0.1
    depth_unit: float = 1e-3


def find_recordings(folder: Path) -> list[Recording]:
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}.")
    inside = {path.name.lower(): path for path in _in_order(folder)}
    named = {stem.lower(): file for stem, file in _images(folder).items()}
    home = next((inside[name] for name in ("rgb", "left", "images") if name in inside), None)
    if "left" in named:
        frames = [Frame(named["left"], *map(named.get, ("right", "depth", "disp_left")))]
    elif home or "calib.json" in inside:
        extras = [_images(inside.get(name)) for name in ("right", "depth", "disp_left")]
        frames = [
            Frame(file, *(extra.get(stem) for extra in extras))
            for stem, file in _images(home or folder).items()
        ]
    else:
        return [each for sub in inside.values() if sub.is_dir() for each in find_recordings(sub)]
    if not frames:
        raise UserError(f"There are no frames in {home or folder}.")
    recording = Recording(folder.name, frames)
    if "calib.json" in inside:
        _calibrate(recording, inside["calib.json"])
    elif len(frames) > 1:
        raise UserError(f"{folder} needs a calib.json with fx, fy, cx, cy, width and height.")
    return [recording]


def _in_order(folder: Path) -> list[Path]:
    return natural_sorted(folder / entry.name for entry in entries(folder))


def _images(folder: Path | None) -> dict[str, Path]:
    files = _in_order(folder) if folder and folder.is_dir() else []
    return {file.stem: file for file in files if file.suffix.lower() in FRAME_SUFFIXES}


def _calibrate(recording: Recording, file: Path) -> None:
    try:
        given = {key.lower(): value for key, value in json.loads(file.read_bytes()).items()}
    except (ValueError, AttributeError) as error:
        raise UserError(f"{file} must be a JSON object of numbers: {error}.") from None
    given = {"baseline": recording.baseline, "depth_unit_m": recording.depth_unit} | given

    def number(key: str) -> float:
        if key not in given:
            raise UserError(f"{file} does not give '{key}'.")
        value = math.nan
        with suppress(ValueError):
            value = float(str(given[key]))  # As text, so that true is not taken for 1.
        if not math.isfinite(value) or (value <= 0 and key not in ("cx", "cy")):
            wanted = "a finite number" + " above 0" * (key not in ("cx", "cy"))
            raise UserError(f"In {file}, {key} must be {wanted}, not {json.dumps(given[key])}.")
        return value

    fx, fy, cx, cy, w, h = map(number, ("fx", "fy", "cx", "cy", "width", "height"))
    recording.baseline, recording.depth_unit = number("baseline"), number("depth_unit_m")
    recording.camera = fx / w, fy / h, (cx + 0.5) / w, (cy + 0.5) / h


def find_photos(path: Path) -> list[Path]:
    """The file itself, or the photos at any depth in the folder."""
    if path.is_file():
        return [path]
    files = natural_sorted(walk(path))
    if raw := [file for file in files if file.suffix.lower() in RAW_SUFFIXES]:
        log.info(f"{len(raw):,} photos such as {raw[0]} are left out. Save them as JPEG.")
    return [file for file in files if file.suffix.lower() in (*IMAGE_SUFFIXES, ".mpo")]


def as_pixels(image: Image.Image, size: tuple[int, int]) -> Tensor:
    """(3, H, W), uint8."""
    pixels = np.array(image.convert("RGB").resize(size[::-1], Image.Resampling.BICUBIC))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous()


@lru_cache(maxsize=1024)
def read_frame(file: Path, size: tuple[int, int]) -> Tensor:
    return as_pixels(read_image(file), size)


def true_depth(frame: Frame, recording: Recording, disparity_scale: float) -> Tensor | None:
    """(H, W) at its own resolution, with 0 where it is unknown."""
    file = frame.disparity if frame.depth is None else frame.depth
    if not isinstance(file, Path):
        return file
    image = read_image(file, raw=True)
    image = image.convert("RGB") if image.mode in ("P", "LA", "RGBA") else image
    values = torch.from_numpy(np.asarray(image).astype(np.float32))
    if values.ndim == 3:
        if (values != values[..., :1]).any():
            raise UserError(f"{file} is a coloured picture. True depth must be one value a pixel.")
        values = values[..., 0]
    if frame.depth is None:
        focal = recording.camera[0] * values.shape[1]
        depth = focal * recording.baseline * disparity_scale / values
    else:
        depth = values * recording.depth_unit
    return depth.nan_to_num(0, 0, 0)
