"""Grid cells from a code that preserves distances, after Pettersen et al. 2024.

It is a recipe of its own. Its loss compares all pairs of states in a batch,
so it is a joint loss. A batch is a tensor of walks (B, positions, 2).
"""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainlib import GeneratedData, UserError

from .arena import build_arena
from .rate_maps import grid_scores, rate_maps

BINS = 40  # Along each side of a rate map.
GRID_SCORE = 0.8  # A unit above it counts as a grid cell.


def simulate_walks(count: int, *, size: float, positions: int, step: float) -> Tensor:
    """In a square from (0, 0) to (size, size). A step that would leave it is reversed."""
    turns = np.random.vonmises(0, 4 * math.pi, (positions - 1, count))
    headings = np.random.uniform(0, 2 * math.pi, count) + turns.cumsum(0)
    lengths = np.random.rayleigh(step, (positions - 1, count, 1))
    path = [np.random.uniform(0, size, (count, 2))]
    for move in lengths * np.stack([np.cos(headings), np.sin(headings)], -1):
        is_inside = (path[-1] + move >= 0) & (path[-1] + move <= size)
        path.append(path[-1] + np.where(is_inside, move, -move))
    return torch.from_numpy(np.stack(path, 1)).float()


def build_data(
    size: float = 4 * math.pi,  # The square's side.
    positions: int = 10,  # In a walk.
    step: float = 0.15,  # The scale of the Rayleigh distribution of a step's length.
    batches: int = 1000,  # In an epoch.
    val_walks: int = 4096,  # The rate maps are made from these.
) -> dict[str, GeneratedData]:
    if min(size, positions - 1, step, batches, val_walks) <= 0:
        raise UserError("data's numbers must be above 0, and positions at least 2.")
    walks = partial(simulate_walks, size=size, positions=positions, step=step)
    return {
        "train": GeneratedData(walks, batches=batches),
        "val": GeneratedData(walks, samples=val_walks),
    }


def describe(data: dict[str, Any]) -> dict[str, Any]:
    return {"size": data["train"].generate.keywords["size"]}


class GridNet(nn.Module):
    """Walks (B, T, 2) -> states (B, T, units). It sees the start, and then only the moves."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.start = nn.Sequential(
            nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, units)
        )
        self.recurrent = nn.Linear(units, units, bias=False)
        self.moves = nn.Linear(2, units, bias=False)
        nn.init.eye_(self.recurrent.weight)

    def forward(self, walks: Tensor) -> Tensor:
        states = [F.normalize(self.start(walks[:, 0]).relu(), dim=-1)]
        for drive in self.moves(walks.diff(dim=1)).unbind(1):
            states.append(F.normalize((self.recurrent(states[-1]) + drive).relu(), dim=-1))
        return torch.stack(states, 1)


def build_model(units: int = 256) -> GridNet:
    if units < 1:
        raise UserError(f"model.units must be at least 1, not {units}.")
    return GridNet(units)


def compute_features(model: GridNet, walks: Tensor) -> dict[str, Tensor]:
    with torch.autocast(walks.device.type, enabled=False):  # bf16 cannot tell near places apart.
        return {"positions": walks, "states": model(walks)}


def compute_joint_loss(
    model: GridNet,
    features: dict[str, Tensor],
    sigma: float = 1.2,  # Distances are preserved up to about this one.
    alpha: float = 0.54,  # The weight of that. The rest rewards states that many units share.
) -> dict[str, Tensor]:
    if not (sigma > 0 and 0 <= alpha <= 1):
        raise UserError("loss.sigma must be above 0, and loss.alpha from 0 to 1.")
    (x, y), states = features["positions"].flatten(0, 1).T, features["states"].flatten(0, 1)
    apart = torch.hypot(x[:, None] - x, y[:, None] - y)  # (N, N)
    nearness = torch.exp(-(apart**2) / (2 * sigma**2))
    distance = (nearness * (_distances(states) - apart) ** 2).mean()
    capacity = -states.mean()
    loss = alpha * distance + (1 - alpha) * capacity
    return {"loss": loss, "distance": distance, "capacity": capacity}


def _distances(states: Tensor) -> Tensor:
    """(N, units) -> (N, N), from their products. TF32 and autocast would round those too far."""
    exact = states.double() if states.is_cuda else states
    with torch.autocast(states.device.type, enabled=False):
        products = exact @ exact.T
    lengths = products.diagonal()
    return (lengths[:, None] + lengths - 2 * products).float().clamp(min=1e-8).sqrt()


def predict(model: GridNet, walks: Tensor) -> dict[str, Tensor]:
    return compute_features(model, walks)


def compute_metrics(
    means: dict[str, float], outputs: dict[str, Tensor], info: dict[str, Any]
) -> dict[str, float]:
    scores = grid_scores(_maps(outputs, info["size"]))
    share = (scores > GRID_SCORE).float().mean()
    return {"grid_share": share.item(), "grid_score": scores.mean().item()}


def _maps(visits: dict[str, Tensor], size: float) -> Tensor:
    places, states = visits["positions"].cpu(), visits["states"].cpu()
    return rate_maps([(places, states)], build_arena("square", size), BINS)


@torch.no_grad()
def analyze(model: GridNet, data: dict[str, Any], folder: Path, info: dict[str, Any]) -> None:
    from .figures import draw_rate_maps  # matplotlib is slow to import.

    walks = data["val"].generate(len(data["val"])).to(model.moves.weight.device)
    maps = _maps(compute_features(model, walks), info["size"])
    draw_rate_maps(maps, grid_scores(maps), folder / "rate_maps.png", spread=True)
