"""KITTI's true depth: laser scans as a camera sees them, and the pixels that are scored."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainlib import UserError

NEAREST, FARTHEST = 1e-3, 80.0  # Metres.
_CROP = 0.40810811, 0.99189189, 0.03594771, 0.96405229  # Top, bottom, left, right (Garg et al.).


@dataclass
class Scanner:
    to_pixels: np.ndarray  # (3, 4), from the scanner's coordinates, in which x points forward.
    size: tuple[int, int]  # The image's height and width.

    def depth_map(self, file: Path) -> Tensor:
        """(H, W), with 0 where no point falls, and the nearest where several do."""
        values = np.fromfile(file, np.float32)
        if file.stat().st_size % 16 or not np.isfinite(values).all():
            raise UserError(f"{file} is not a whole scan, of four float32 numbers for each point.")
        points = values.reshape(-1, 4)[:, :3]
        points = points[points[:, 0] >= 0]
        seen = points @ self.to_pixels[:, :3].T + self.to_pixels[:, 3]
        # KITTI's own tools count pixels from 1, and published scores rest on this shift.
        column, row = np.round(seen[:, :2] / seen[:, 2:]).T - 1
        is_inside = (row >= 0) & (row < self.size[0]) & (column >= 0) & (column < self.size[1])
        pixels = row[is_inside].astype(int), column[is_inside].astype(int)
        depth = np.full(self.size, np.inf, np.float32)
        np.minimum.at(depth, pixels, points[is_inside, 0])
        return torch.from_numpy(depth).nan_to_num(posinf=0)


def eigen_pixels(truth: Tensor) -> Tensor:
    """The true depth (H, W), with 0 for all that Eigen's protocol leaves out."""
    height, width = truth.shape
    top, bottom, left, right = _CROP
    crop = (
        slice(int(top * height), int(bottom * height)),
        slice(int(left * width), int(right * width)),
    )
    kept = torch.zeros_like(truth)
    kept[crop] = truth[crop]
    return kept.where((kept > NEAREST) & (kept < FARTHEST), 0)
