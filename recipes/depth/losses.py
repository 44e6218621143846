"""The terms of the loss. Images are (..., C, H, W), with values from 0 to 1."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional as F


def _local_mean(x: Tensor) -> Tensor:
    """Over 3x3 windows, with mirrored edges. On a CPU, this is faster than avg_pool2d."""
    flat = F.pad(x.flatten(0, -4), (1, 1, 1, 1), mode="reflect")
    channels = flat.shape[0] * flat.shape[1]
    with torch.autocast(x.device.type, enabled=False):
        box = flat.new_full((channels, 1, 3, 3), 1 / 9)
        return F.conv2d(flat.flatten(0, 1)[None], box, groups=channels).view(x.shape)


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """Structural similarity at each pixel (Wang et al. 2004): 1 where the two are equal."""
    mean_a, mean_b = _local_mean(a), _local_mean(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    covariance, variances = _local_mean(a * b) - product, _local_mean(a**2 + b**2) - squares
    c1, c2 = 0.01**2, 0.03**2
    return (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))


def photometric_error(a: Tensor, b: Tensor) -> Tensor:
    """0.85 (1 - SSIM) / 2 + 0.15 L1 at each pixel, averaged over the channels."""
    return (0.85 * ((1 - ssim(a, b)) / 2).clamp(0, 1) + 0.15 * (a - b).abs()).mean(-3)


def least_error(errors: Tensor, unmoved: Tensor | None = None) -> Tensor:
    """(B, S, H, W) -> (B, H, W). Each pixel takes its best source, as some cannot see it.

    `unmoved` are the errors of the sources as they are. Where one of them wins, the pixel moves
    with the camera or has no texture, and gives no gradient: that is auto-masking.
    """
    least = errors.min(1).values
    return least if unmoved is None else torch.minimum(least, unmoved.amin(1) + 1e-5)


def _edge_aware_slope(x: Tensor, image: Tensor) -> Tensor:
    """The mean of |dx| exp(-|d image|) across, plus that down."""
    image = F.interpolate(image, x.shape[-2:], mode="area")
    across, down = (
        (x.diff(dim=d).abs() * (-image.diff(dim=d).abs().mean(1, keepdim=True)).exp()).mean()
        for d in (-1, -2)
    )
    return across + down


def smoothness(disparity: Tensor, image: Tensor) -> Tensor:
    """Disparity should change only where the image does. Its own scale is divided out."""
    return _edge_aware_slope(disparity / disparity.mean((2, 3), keepdim=True), image)


def curvature(disparity: Tensor, image: Tensor) -> Tensor:
    """The same for second derivatives, which a flat surface such as a road does not have."""
    disparity = disparity / disparity.mean((2, 3), keepdim=True)
    image = F.interpolate(image, disparity.shape[-2:], mode="area")
    total = disparity.new_zeros(())
    for first, second in itertools.product((-1, -2), repeat=2):
        bend, edges = (x.diff(dim=first).diff(dim=second).abs() for x in (disparity, image))
        total = total + (bend * (-edges.mean(1, keepdim=True)).exp()).mean()
    return total


def discriminative(features: Tensor, image: Tensor) -> Tensor:
    """Rewards features that change from pixel to pixel, above all where the image is flat."""
    return -_edge_aware_slope(features, image)


def convergent(features: Tensor) -> Tensor:
    """Penalises their second derivatives, so that the matching has wide basins."""
    across, down = features.diff(dim=-1), features.diff(dim=-2)
    xx, xy, yy = across.diff(dim=-1), across.diff(dim=-2), down.diff(dim=-2)
    return xx.abs().mean() + 2 * xy.abs().mean() + yy.abs().mean()
