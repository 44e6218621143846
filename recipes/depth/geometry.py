"""View synthesis: where each pixel of one camera lies in the image of another.

A camera looks along z, with x to the right and y down. Its intrinsics are (fx, fy, cx, cy) as
shares of the image's width and height, so they hold at every resolution.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def rigid_motion(pose: Tensor) -> Tensor:
    """A rotation vector and a translation (..., 6) -> the matrix [R | t] (..., 3, 4)."""
    x, y, z = pose[..., :3].unbind(-1)
    zero = torch.zeros_like(x)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).unflatten(-1, (3, 3))
    angle = (x * x + y * y + z * z + 1e-12).sqrt()[..., None, None]
    square = (cross[..., None] * cross[..., None, :, :]).sum(-2)  # Autocast would round a matmul.
    rotation = (  # Rodrigues' formula.
        torch.eye(3, device=pose.device)
        + angle.sin() / angle * cross
        + 2 * ((angle / 2).sin() / angle) ** 2 * square
    )
    return torch.cat([rotation, pose[..., 3:, None]], -1)


def reversed_pose(pose: Tensor) -> Tensor:
    """(..., 6): the rotation vector and the translation that undo these."""
    motion = rigid_motion(pose)
    return -torch.cat([pose[..., :3], (motion[..., :3] * motion[..., 3:]).sum(-2)], -1)


def camera_path(poses: Tensor) -> Tensor:
    """(B, N, 6) -> (B, 1 + N, 3): the camera's places, as seen from its first.

    Each pose moves points from one frame's camera into the next one's.
    """
    places = poses.new_zeros(len(poses), 1, 3)
    for back in rigid_motion(reversed_pose(poses)).flip(1).unbind(1):  # From the last frame.
        moved = (back[:, None, :, :3] * places[:, :, None]).sum(-1) + back[:, None, :, 3]
        places = F.pad(moved, (0, 0, 1, 0))
    return places


def pixel_rays(camera: Tensor, height: int, width: int) -> Tensor:
    """(B, 4) -> (B, 3, H, W): the point at depth 1 behind the centre of each pixel."""
    fx, fy, cx, cy = camera[:, :, None, None].unbind(1)
    u = (torch.arange(width, device=camera.device) + 0.5) / width
    v = (torch.arange(height, device=camera.device)[:, None] + 0.5) / height
    return torch.stack(torch.broadcast_tensors((u - cx) / fx, (v - cy) / fy, fx / fx), 1)


def project(depth: Tensor, camera: Tensor, motions: Tensor) -> Tensor:
    """(B, 1, H, W), (B, 4), (B, S, 3, 4) -> (B, S, H, W, 2): places in the sources, in [-1, 1]."""
    height, width = depth.shape[-2:]
    points = (pixel_rays(camera, height, width) * depth).flatten(2)  # (B, 3, H * W)
    moved = motions[..., 3:]  # Term by term: in TF32 or under autocast, a matmul is off by pixels.
    for axis in range(3):
        moved = moved + motions[..., axis, None] * points[:, None, None, axis]  # (B, S, 3, H * W)
    focal, centre = camera[:, None, :, None].chunk(2, 2)
    places = moved[:, :, :2] / moved[:, :, 2:].clamp(min=1e-3) * focal + centre
    return torch.unflatten((2 * places - 1).mT, 2, (height, width))


def sample(sources: Tensor, grid: Tensor) -> Tensor:
    """Read images or features (B, S, C, h, w) at the places that `project` gave."""
    flat, places = sources.flatten(0, 1).float(), grid.flatten(0, 1)
    if places.shape[1:3] != flat.shape[2:]:
        places = F.interpolate(places.movedim(3, 1), flat.shape[2:], mode="area").movedim(1, 3)
    sampled = F.grid_sample(flat, places, padding_mode="border", align_corners=False)
    return torch.unflatten(sampled, 0, sources.shape[:2])
