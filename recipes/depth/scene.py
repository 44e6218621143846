"""A small rendered video, for when there is no data: a stereo camera sways through a room."""

import math

import torch
from torch import Tensor

from trainlib.readers.recordings import Frame, Recording

from .geometry import pixel_rays, rigid_motion

_ROOM = torch.tensor([[-2.5, -1.5, -2.0], [2.5, 1.0, 4.5]])  # Opposite corners, in metres.
_BOXES = torch.tensor(
    [
        [[-1.4, 0.1, 1.8], [-0.6, 1.0, 2.4]],
        [[0.5, -0.5, 2.4], [1.2, 1.0, 3.0]],
        [[-0.3, 0.5, 1.5], [0.3, 1.0, 1.9]],
    ]
)


def render(pose: Tensor, camera: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The uint8 image (3, H, W) and the depth (H, W) from a camera that `pose` (3, 4) places."""
    rays = pixel_rays(camera[None], *size)[0].movedim(0, -1) @ pose[:, :3].T  # (H, W, 3)
    reach = (torch.cat([_ROOM[None], _BOXES]) - pose[:, 3]) / rays[:, :, None, None]
    enter, leave = reach.amin(-2).amax(-1), reach.amax(-2).amin(-1)  # (H, W, 1 + boxes)
    hits = enter.where((enter > 0) & (enter < leave), math.inf)
    hits[..., 0] = leave[..., 0]  # The room is seen from inside.
    depth, thing = hits.min(-1)
    points = pose[:, 3] + rays * depth[..., None]

    dice = torch.Generator().manual_seed(0)  # The same paint from every point of view.
    waves, colours = 4 * torch.randn(3, 12, generator=dice), torch.randn(12, 3, generator=dice)
    tints = torch.randn(1 + len(_BOXES), 3, generator=dice)
    paint = (0.4 * (points @ waves).sin() @ colours + tints[thing]).sigmoid()
    return (255 * paint).round().byte().movedim(-1, 0), depth


def rendered_recording(size: tuple[int, int], frames: int = 250) -> Recording:
    recording = Recording("rendered", [], camera=(0.8, 0.8 * size[1] / size[0], 0.5, 0.5))
    camera = torch.tensor(recording.camera)
    for number in range(frames):
        t = number / 20
        turn = [0.05 * math.sin(0.9 * t), 0.25 * math.sin(0.55 * t), 0]
        place = [0.8 * math.sin(t), 0.15 * math.sin(1.7 * t), 0.4 * math.cos(0.8 * t) - 0.3]
        pose = rigid_motion(torch.tensor([*turn, *place]))
        image, depth = render(pose, camera, size)
        pose[:, 3] += recording.baseline * pose[:, 0]
        recording.frames.append(Frame(image, render(pose, camera, size)[0], depth))
    return recording
