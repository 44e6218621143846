"""KITTI's raw and odometry layouts: folders, calibrations, laser scans, poses and split files."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainlib.errors import UserError
from trainlib.readers.image_files import read_image
from trainlib.readers.recordings import Frame, Recording
from trainlib.text import open_text

Target = tuple[Recording, int]
_SIDES = {"l": 0, "r": 1, "0": 0, "1": 1, "2": 0, "3": 1}  # A side can be named by its camera.


def find_drives(root: Path) -> dict[str, Path]:
    """The raw drives and the odometry sequences in this folder, or up to three levels below it."""
    for depth in range(4):
        cameras = [root.glob("*/" * depth + name) for name in ("image_0[0-3]", "image_[0-3]")]
        # An absolute path, since a calibration lies beside its drive.
        drives = sorted({each.absolute().parent for found in cameras for each in found})
        if drives:
            return {_key(drive.name): drive for drive in drives}
    return {}


def _key(name: str) -> str:
    """A split file may call the sequence 06 just 6."""
    return str(int(name)) if name.isdecimal() else name


@dataclass
class Kitti:
    root: Path
    drives: dict[str, Path]
    depth_root: Path | None = None  # That of the official depth maps.
    _cameras: dict[tuple[str, int], "Camera"] = field(default_factory=dict)

    def camera(self, key: str, side: int) -> "Camera":
        """A colour camera if the drive has one, and otherwise a grey one."""
        if (key, side) not in self._cameras:
            drive = self.drives[key]
            has_colour = any(drive.glob("image_*[23]"))
            self._cameras[key, side] = Camera(drive, 2 * has_colour + side, self._maps_of(drive))
        return self._cameras[key, side]

    def _maps_of(self, drive: Path) -> Path | None:
        if self.depth_root is None:
            return None
        root = self.depth_root
        found = (home for depth in range(3) for home in root.glob("*/" * depth + drive.name))
        return next((home for home in found if (home / "proj_depth").is_dir()), root)

    def recordings(self) -> list[Recording]:
        """All that the left cameras have filmed."""
        targets = (t for key in self.drives for t in self.camera(key, 0).targets.values())
        return [recording for recording, at in targets if at == 0]

    def read_list(self, file: Path) -> list[Target]:
        """The frames that a split file names, in its order."""
        targets = []
        for line, key, number, side in _read_lines(file):
            if key not in self.drives:
                raise UserError(f"{file}, line {line}: there is no drive {key} in {self.root}.")
            camera = self.camera(key, side)
            if number not in camera.targets:
                raise UserError(f"{file}, line {line}: {camera.folder} has no frame {number}.")
            targets.append(camera.targets[number])
        if not targets:
            raise UserError(f"{file} lists no frames.")
        return targets


def _read_lines(file: Path) -> Iterator[tuple[int, str, int, int]]:
    """Each line's number, and its drive, frame and side."""
    if not file.is_file():
        raise UserError(f"There is no split file {file}.")
    with open_text(file) as lines:
        for number, line in enumerate(lines, 1):
            if match := re.fullmatch(r"\s*(\S+)\s+(\d+)(?:\s+([lrLR0-3]))?\s*", line):
                drive, frame, side = match.groups("l")
                yield number, _key(PureWindowsPath(drive).name), int(frame), _SIDES[side.lower()]
            elif line.strip():
                raise UserError(
                    f"{file}, line {number}: expected a drive, a frame and l or r, as in "
                    f"'2011_09_26/2011_09_26_drive_0001_sync 5 l', and not {line.strip()[:80]!r}."
                )


@dataclass
class Camera:
    """One of the cameras of a raw drive or of an odometry sequence."""

    drive: Path
    number: int  # 0 and 1 are the grey pair, and 2 and 3 the colour pair. The left one is even.
    depth_maps: Path | None = None  # The drive's folder of official depth maps, if they are used.

    @cached_property
    def is_raw(self) -> bool:
        return any(self.drive.glob("image_0[0-3]"))

    @cached_property
    def folder(self) -> Path:
        return self.drive / (
            f"image_0{self.number}/data" if self.is_raw else f"image_{self.number}"
        )

    @cached_property
    def images(self) -> dict[int, str]:
        return numbered_files(self.folder, "png", "jpg", "jpeg")

    @cached_property
    def partner(self) -> "Camera":
        return Camera(self.drive, self.number ^ 1)

    @cached_property
    def _calibration(self) -> Path:
        if self.is_raw:
            return self.drive.parent / "calib_cam_to_cam.txt"
        return self.drive / "calib.txt"

    @cached_property
    def projection(self) -> np.ndarray:
        name = f"P_rect_0{self.number}" if self.is_raw else f"P{self.number}"
        return read_matrix(self._calibration, name, 3, 4)

    @cached_property
    def size(self) -> tuple[int, int]:
        """The height and width that `projection` holds for."""
        if self.is_raw:
            width, height = read_matrix(self._calibration, f"S_rect_0{self.number}", 2)
        else:
            width, height = read_image(self.folder / self.images[min(self.images)]).size
        return int(height), int(width)

    @property
    def place(self) -> float:
        """How many metres it lies to the right of camera 0."""
        return float(-self.projection[0, 3] / self.projection[0, 0])

    @cached_property
    def _truth_folder(self) -> Path:
        if self.depth_maps:
            return self.depth_maps / f"proj_depth/groundtruth/image_0{self.number}"
        return self.drive / "velodyne_points/data"

    @cached_property
    def _truths(self) -> dict[int, str]:
        return numbered_files(self._truth_folder, "png" if self.depth_maps else "bin")

    @cached_property
    def _scan_to_pixels(self) -> np.ndarray:
        """(3, 4), from the scanner's coordinates, in which x points forward."""
        file, to_camera = self.drive.parent / "calib_velo_to_cam.txt", np.eye(4)
        mounting = np.hstack([read_matrix(file, "R", 3, 3), read_matrix(file, "T", 3, 1)])
        to_camera[:3] = read_matrix(self._calibration, "R_rect_00", 3, 3) @ mounting
        return np.asarray(self.projection @ to_camera)

    def read_scan(self, file: Path) -> Tensor:
        """A depth map (H, W), with 0 where no point falls, and the nearest where several do."""
        values = np.fromfile(file, np.float32)
        if file.stat().st_size % 16 or not np.isfinite(values).all():
            raise UserError(f"{file} is not a whole scan, of four float32 numbers for each point.")
        points = values.reshape(-1, 4)[:, :3]
        points = points[points[:, 0] >= 0]
        seen = points @ self._scan_to_pixels[:, :3].T + self._scan_to_pixels[:, 3]
        # KITTI's own tools count pixels from 1, and published scores rest on this shift.
        column, row = np.round(seen[:, :2] / seen[:, 2:]).T - 1
        is_inside = (row >= 0) & (row < self.size[0]) & (column >= 0) & (column < self.size[1])
        pixels = row[is_inside].astype(int), column[is_inside].astype(int)
        depth = np.full(self.size, np.inf, np.float32)
        np.minimum.at(depth, pixels, points[is_inside, 0])
        return torch.from_numpy(depth).nan_to_num(posinf=0)

    @cached_property
    def poses(self) -> np.ndarray | None:
        """(frames, 3, 4), from this camera to the world."""
        file = self.drive.parent.parent / "poses" / f"{self.drive.name}.txt"
        if self.is_raw or not file.is_file():
            return None
        try:
            with open_text(file) as lines:
                poses = np.asarray_chkfinite(
                    [line.split() for line in lines if line.strip()], float
                )
            poses = poses.reshape(len(poses), 3, 4)
        except ValueError:
            raise UserError(f"{file} must have 12 numbers on each line.") from None
        if len(poses) <= max(self.images):
            raise UserError(f"{file} has {len(poses)} poses, and none for {max(self.images)}.")
        poses[:, :, 3] += self.place * poses[:, :, 0]
        return poses

    def frame(self, number: int) -> Frame:
        frame = Frame(self.folder / self.images[number])
        if name := self.partner.images.get(number):
            frame.right = self.partner.folder / name
        if name := self._truths.get(number):
            frame.depth = self._truth_folder / name
        return frame

    @cached_property
    def targets(self) -> dict[int, Target]:
        """By frame number. Each unbroken run of frames is a recording of its own."""
        if not self.images:
            return {}
        (fx, _, cx, _), (_, fy, cy, _) = self.projection[:2].tolist()
        height, width = self.size
        camera = fx / width, fy / height, (cx + 0.5) / width, (cy + 0.5) / height
        baseline = self.partner.place - self.place if self.partner.images else 0.0
        targets = {}
        for _, run in groupby(enumerate(sorted(self.images)), lambda pair: pair[1] - pair[0]):
            numbers = [number for _, number in run]
            frames = Frames(self, range(numbers[0], numbers[-1] + 1))
            recording = Recording(self.drive.name, frames, camera, baseline, depth_unit=1 / 256)
            targets.update({number: (recording, at) for at, number in enumerate(numbers)})
        return targets


@dataclass
class Frames:
    """Consecutive frames of a camera. It is indexed as a list is, and makes each when asked."""

    camera: Camera
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return Frames(self.camera, self.numbers[at])
        return self.camera.frame(self.numbers[at])


def numbered_files(folder: Path, *suffixes: str) -> dict[int, str]:
    """The names of files such as 0000000012.png, by their numbers. The first suffix wins."""
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208, as Paths take too long.
    found = {}
    for suffix in reversed(suffixes):
        for name in names:
            stem, _, ending = name.partition(".")
            if stem.isdecimal() and ending.lower() == suffix:
                found[int(stem)] = name
    return found


def read_matrix(file: Path, name: str, *shape: int) -> np.ndarray:
    """From a calibration file, whose lines are like `P0: 1.0 0.0 ...`."""
    if not file.is_file():
        raise UserError(f"KITTI's calibration file {file} is missing.")
    with open_text(file) as lines:
        rows = {key.strip(): rest for key, _, rest in (line.partition(":") for line in lines)}
    try:
        return np.asarray_chkfinite(rows[name].split(), float).reshape(shape)
    except (KeyError, ValueError):
        raise UserError(f"{file} needs a line '{name}:' with {np.prod(shape)} numbers.") from None
