"""Where each unit fires, and how much that looks like a hexagonal grid (Sargolini et al. 2006)."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from .arena import Arena


def rate_maps(visits: Iterable[tuple[Tensor, Tensor]], arena: Arena, bins: int = 24) -> Tensor:
    """Positions (..., 2) and rates (..., units) -> mean rates (units, y, x). NaN is unvisited."""
    sums, counts = torch.zeros(()), torch.zeros(bins * bins)
    for positions, rates in visits:
        shares = (positions.flatten(0, -2) - torch.from_numpy(arena.low)) / arena.size
        x, y = (shares * bins).long().clamp(0, bins - 1).unbind(1)
        flat, places = rates.flatten(0, -2).float(), y * bins + x
        sums = sums + flat.new_zeros(bins * bins, flat.shape[1]).index_add(0, places, flat)
        counts += places.bincount(minlength=bins * bins)
    return (sums.T / counts).reshape(-1, bins, bins)


def autocorrelograms(maps: Tensor) -> Tensor:
    """(units, n, n) -> (units, 2n - 1, 2n - 1): each map's correlation with itself, shifted."""
    size = (2 * maps.shape[-1] - 1,) * 2
    seen, x = maps.isfinite().double(), maps.nan_to_num(0).double()

    def overlap(a: Tensor, b: Tensor) -> Tensor:
        spectrum = torch.fft.rfft2(a, size) * torch.fft.rfft2(b, size).conj()
        sums: Tensor = torch.fft.fftshift(torch.fft.irfft2(spectrum, size), (-2, -1))
        return sums

    n, first, second = overlap(seen, seen), overlap(x, seen), overlap(seen, x)
    spreads = n * overlap(x * x, seen) - first**2, n * overlap(seen, x * x) - second**2
    floor = 1e-9 * n.amax() * x.square().sum((1, 2), keepdim=True)  # Below it, rounding.
    pearson = (n * overlap(x, x) - first * second) / (spreads[0] * spreads[1]).sqrt()
    return pearson.where((n > 19.5) & (torch.minimum(*spreads) > floor), 0).float()


def _rotated(images: Tensor, degrees: float) -> Tensor:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    turn = torch.tensor([[[cos, -sin, 0], [sin, cos, 0]]])
    grid = F.affine_grid(turn, [1, *images.shape], align_corners=False)
    return F.grid_sample(images[None], grid, align_corners=False)[0]


def grid_scores(maps: Tensor) -> Tensor:
    """min(r60, r120) - max(r30, r90, r150), on the best of several rings of the autocorrelogram.

    A perfect grid scores above 1. Chance patterns can pass 0.3, so look at the maps.
    """
    images, bins = autocorrelograms(maps), maps.shape[-1]
    offsets = torch.arange(1.0 - bins, bins) / bins
    radius = offsets.hypot(offsets[:, None])
    turned = torch.stack([_rotated(images, degrees) for degrees in (0, 60, 120, 30, 90, 150)])
    scores = []
    for outer in (0.4, 0.5, 0.6, 0.7, 0.8):
        rings = turned[..., (radius > 0.2) & (radius <= outer)]
        rings = rings - rings.mean(-1, keepdim=True)
        r = F.cosine_similarity(rings[:1], rings[1:], dim=-1)
        scores.append(r[:2].amin(0) - r[2:].amax(0))
    return torch.stack(scores).amax(0)
