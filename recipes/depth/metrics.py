"""The usual scores of a depth map (Eigen et al. 2014) and of a path. A depth of 0 is unknown."""

import torch
from torch import Tensor
from torch.nn import functional as F

NEAREST, FARTHEST = 1e-3, 80.0  # Metres.
_CROP = 0.40810811, 0.99189189, 0.03594771, 0.96405229  # Top, bottom, left, right (Garg et al.).


def _median(values: Tensor, known: Tensor) -> Tensor:
    """Of each image's known pixels, in a shape that broadcasts against the images."""
    images = values.shape[:-2]
    # On a GPU, `train.deterministic` forbids a median along one dimension, but not a sort.
    ordered = values.where(known, torch.nan).reshape(*images, -1).sort().values  # NaN comes last.
    middle = (known.reshape(*images, -1).sum(-1, keepdim=True) - 1).clamp(min=0) // 2
    medians = ordered.gather(-1, middle)[..., 0]
    return medians[..., None, None] if images else medians


def median_scaled(depth: Tensor, truth: Tensor) -> Tensor:
    known = truth > 0
    return depth * _median(truth, known) / _median(depth, known)


def depth_errors(depth: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """(..., H, W) -> (...). Unknown pixels are masked: picking the others would stall a GPU."""
    known, pixels = truth > 0, tuple(range(-min(truth.ndim, 2), 0))

    def mean(values: Tensor) -> Tensor:
        return values.where(known, 0).sum(pixels) / known.sum(pixels)

    ratio = torch.maximum(depth / truth, truth / depth)
    return {
        "abs_rel": mean((depth - truth).abs() / truth),
        "sq_rel": mean((depth - truth) ** 2 / truth),
        "rmse": mean((depth - truth) ** 2).sqrt(),
        "rmse_log": mean(ratio.log() ** 2).sqrt(),
        **{f"delta{n}": mean((ratio < 1.25**n).float()) for n in (1, 2, 3)},
    }


def score(disparity: Tensor, truths: Tensor, *, median_scaling: bool) -> dict[str, Tensor]:
    """Means over the images, at the truth's resolution.

    "constant" is the baseline: the abs_rel of a wall at each image's true median depth.
    """
    depths = 1 / F.interpolate(disparity, truths.shape[-2:], mode="bilinear")[:, 0]
    errors = depth_errors(median_scaled(depths, truths) if median_scaling else depths, truths)
    wall = median_scaled(torch.ones_like(truths), truths)
    errors["constant"] = depth_errors(wall, truths)["abs_rel"]
    return {name: each.mean() for name, each in errors.items()}


def score_kitti(
    disparity: Tensor, truths: Tensor, sizes: Tensor, *, median_scaling: bool
) -> dict[str, Tensor]:
    """Eigen's protocol, for truths (B, H, W) that are padded beyond their own `sizes` (B, 2)."""
    rows, columns = (torch.arange(n, device=truths.device) + 0.5 for n in truths.shape[1:])
    centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)  # (H, W, 2)
    grid = 2 * centres / sizes.flip(1)[:, None, None] - 1  # It enlarges each to its own size.
    depths = 1 / F.grid_sample(disparity, grid, padding_mode="border", align_corners=False)[:, 0]

    def median(values: Tensor) -> Tensor:
        """Halfway between the two middle values, as the published scores have it."""
        return (_median(values, truths > 0) - _median(-values, truths > 0)) / 2

    wall = median(truths)
    if median_scaling:
        depths = depths * wall / median(depths)
    errors = depth_errors(depths.clamp(NEAREST, FARTHEST), truths)
    errors["constant"] = depth_errors(wall, truths)["abs_rel"]
    return {name: each.mean() for name, each in errors.items()}


def trajectory_error(path: Tensor, truth: Tensor) -> Tensor:
    """Places (B, N, 3) -> (B,): the root of the summed squares, over N, at the best scale."""
    scale = (path * truth).sum((1, 2)) / path.square().sum((1, 2)).clamp(min=1e-30)
    return (scale[:, None, None] * path - truth).square().sum((1, 2)).sqrt() / path.shape[1]


def score_path(path: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Beside two baselines: a camera that stands still, and one that goes evenly straight ahead."""
    still = torch.zeros_like(truth)
    ahead = F.pad(torch.arange(truth.shape[1], device=truth.device)[:, None], (2, 0)) + still
    paths = {"pose_error": path, "standing_still": still, "straight_ahead": ahead}
    return {name: trajectory_error(each, truth).mean() for name, each in paths.items()}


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
