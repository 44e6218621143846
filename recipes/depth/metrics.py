"""The usual scores of a depth map (Eigen et al. 2014). A true depth of 0 means unknown."""

import torch
from torch import Tensor
from torch.nn import functional as F


def median_scaled(depth: Tensor, truth: Tensor) -> Tensor:
    known = truth > 0
    return depth * truth[known].median() / depth[known].median()


def depth_errors(depth: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """For one image."""
    depth, truth = depth[truth > 0], truth[truth > 0]
    ratio = torch.maximum(depth / truth, truth / depth)
    return {
        "abs_rel": ((depth - truth).abs() / truth).mean(),
        "sq_rel": ((depth - truth) ** 2 / truth).mean(),
        "rmse": ((depth - truth) ** 2).mean().sqrt(),
        "rmse_log": (ratio.log() ** 2).mean().sqrt(),
        **{f"delta{n}": (ratio < 1.25**n).float().mean() for n in (1, 2, 3)},
    }


def score(disparity: Tensor, truths: Tensor, *, median_scaling: bool) -> dict[str, Tensor]:
    """Means over the images, at the truth's resolution.

    "constant" is the baseline: the abs_rel of a wall at each image's true median depth.
    """
    depths = 1 / F.interpolate(disparity, truths.shape[-2:], mode="bilinear")[:, 0]
    rows = []
    for depth, truth in zip(depths, truths, strict=True):
        wall = depth_errors(median_scaled(torch.ones_like(truth), truth), truth)
        errors = depth_errors(median_scaled(depth, truth) if median_scaling else depth, truth)
        rows.append(errors | {"constant": wall["abs_rel"]})
    return {name: torch.stack([row[name] for row in rows]).mean() for name in rows[0]}
