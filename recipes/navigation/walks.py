"""Paths through an arena: simulated ones, and those of a real animal."""

from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from trainlib import UserError, hash_files

from .arena import Arena

_SPEED_MEMORY = 0.7  # Seconds over which the speed stays alike.
_TURNING = 1.2  # The spread of the heading's change over one second, in radians.


@dataclass
class Walks:
    """Call it for a batch of random walks (count, 1 + steps, 2).

    The speed follows a Rayleigh distribution and the heading drifts. An agent that would leave the
    arena stays where it is, and turns until its way is free.
    """

    arena: Arena
    steps: int
    dt: float
    speed: float

    def __call__(self, count: int) -> Tensor:
        noise = np.random.standard_normal((3, self.steps, count))
        drift = _TURNING * self.dt**0.5 * noise[0].cumsum(0) + np.random.uniform(
            0, 2 * np.pi, count
        )
        effort, memory = noise[1] + 1j * noise[2], np.exp(-self.dt / _SPEED_MEMORY)
        for step in range(1, self.steps):
            effort[step] = memory * effort[step - 1] + (1 - memory**2) ** 0.5 * effort[step]
        moves = np.abs(effort) * self.speed * self.dt / (np.pi / 2) ** 0.5 * np.exp(1j * drift)

        # Places and directions are complex numbers, so that a turn is a product.
        path = [self.arena.sample(count).view(complex)[:, 0]]
        turned, swerve = np.ones(count, complex), np.exp(0.6j * np.random.choice([-1, 1], count))
        for move in moves:
            goal = path[-1] + move * turned
            is_free = self.arena.contains(goal[:, None].view(float))
            path.append(np.where(is_free, goal, path[-1]))
            turned = np.where(is_free, turned, turned * swerve)
        return torch.view_as_real(torch.from_numpy(np.stack(path, 1))).float()


def read_recorded(file: Path, walks: Walks) -> Tensor:
    """A recording, resampled and cut into paths like those of `walks`. Gaps are bridged."""
    try:
        with np.load(file.expanduser()) as arrays:
            t, positions = arrays["t"].astype(float).ravel(), arrays["pos"].astype(float)
    except (OSError, KeyError, ValueError, TypeError, EOFError, BadZipFile) as error:
        raise UserError(f"{file} must be an .npz with the arrays t and pos: {error}") from None
    if positions.shape != (len(t), 2):
        raise UserError(f"In {file}, pos has the shape {positions.shape}, and not ({len(t)}, 2).")
    is_tracked = np.isfinite(positions).all(1) & np.isfinite(t)
    t, positions = t[is_tracked], positions[is_tracked]
    if len(t) < 2 or (np.diff(t) < 0).any() or t[-1] - t[0] < walks.steps * walks.dt:
        raise UserError(f"In {file}, t must rise, and span at least data.duration in seconds.")
    if walks.arena.contains(positions).mean() < 0.9:
        raise UserError(
            f"The path in {file} spans {positions.min(0)} to {positions.max(0)}, and leaves the "
            f"arena, which spans {walks.arena.low} to {walks.arena.high} in metres."
        )
    times = t[0] + walks.dt * np.arange(int((t[-1] - t[0]) / walks.dt + 1e-6) + 1)
    even = np.stack([np.interp(times, t, axis) for axis in positions.T], 1)
    paths = torch.from_numpy(even).float().unfold(0, walks.steps + 1, walks.steps).mT
    paths.content_hash = hash_files(file)  # type: ignore[attr-defined]
    return paths
