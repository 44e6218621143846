"""Clips with a direction in time: a ball flies towards the camera, and so it grows."""

import numpy as np

SIDE = 16


def simulate(count: int, frames: int) -> np.ndarray:
    """(count, frames, SIDE * SIDE), from -1 to 1 but for the noise.

    The ball's size, its speed and the lighting differ from clip to clip, so a frame alone says
    little about its place in time.
    """

    def draw(low: float, high: float) -> np.ndarray:
        return np.random.uniform(low, high, (count, 1, 1, 1)).astype(np.float32)

    t = np.linspace(0, 1, frames, dtype=np.float32)[:, None, None]
    axis = (np.arange(SIDE, dtype=np.float32) + 0.5) / SIDE
    x, y = (draw(0.3, 0.7) * (1 - t) + draw(0.3, 0.7) * t for _ in "xy")
    radius = draw(0.08, 0.2) / (1 - draw(0.25, 0.45) * t)
    ball = (0.5 + SIDE * (radius - np.hypot(axis - x, axis[:, None] - y))).clip(0, 1)
    pixels = draw(-1, -0.5) * (1 - ball) + draw(0.3, 1) * ball
    pixels += 0.03 * np.random.standard_normal(pixels.shape)
    return np.asarray(pixels.reshape(count, frames, -1))
