"""The enclosure: any polygon."""

from typing import Any

import numpy as np

from trainlib import UserError


class Arena:
    def __init__(self, corners: Any) -> None:
        self.corners = np.asarray(corners, dtype=np.float64)  # (N, 2), in order around it.
        self.low, self.high = self.corners.min(0), self.corners.max(0)
        self.size = float((self.high - self.low).max())
        self._walls = np.roll(self.corners, -1, 0) - self.corners
        rise = np.where(self._walls[:, 1] == 0, np.inf, self._walls[:, 1])
        self._slopes, self._ends = self._walls[:, 0] / rise, np.roll(self.corners[:, 1], -1)

    @property
    def area(self) -> float:
        x, y = self.corners.T
        return abs(float(x @ self._walls[:, 1] - y @ self._walls[:, 0])) / 2

    def contains(self, points: np.ndarray) -> np.ndarray:
        """(P, 2) -> (P,). From inside, a ray to the right crosses an odd number of walls."""
        x, y = points[:, :1], points[:, 1:]
        is_level = (self.corners[:, 1] > y) != (self._ends > y)
        is_right = x < self.corners[:, 0] + (y - self.corners[:, 1]) * self._slopes
        return np.asarray(np.logical_xor.reduce(is_level & is_right, axis=1))

    def sample(self, count: int) -> np.ndarray:
        """Points spread evenly over the floor."""
        points = np.empty((0, 2))
        while len(points) < count:
            tries = np.random.uniform(self.low, self.high, (2 * count, 2))
            points = np.concatenate([points, tries[self.contains(tries)]])
        return points[:count]


def build_arena(shape: str | int | list[list[float]], size: float) -> Arena:
    """A named or regular shape fills the square from (0, 0) to (size, size)."""
    if isinstance(shape, list):
        if len(shape) < 3 or any(len(c) != 2 for c in shape) or not Arena(shape).area > 1e-9:
            raise UserError("data.arena's corners must be 3 or more [x, y], in order around it.")
        return Arena(shape)
    sides = {"square": 4, "round": 64}.get(str(shape).lower(), shape)
    if not isinstance(sides, int) or sides < 3:
        raise UserError(
            f"data.arena must be square, round, a number of sides or corners, not {shape}."
        )
    angles = (np.arange(sides) + 0.5) * 2 * np.pi / sides
    corners = np.stack([np.sin(angles), -np.cos(angles)], 1)
    return Arena(((corners - corners.min(0)) * size / np.ptp(corners, axis=0).max()).round(12))
