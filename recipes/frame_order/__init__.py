"""Order pre-training: put a clip's shuffled frames back in order.

After DCR (Xu et al. 2022). A sample holds "frames" (T, D) and each frame's true "position" (T,).
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainlib import UserError

from .data import Clips
from .data import build_data as build_data

Batch = dict[str, Tensor]


class OrderNet(nn.Module):
    """A transformer with no position encoding: shuffling its frames only shuffles its outputs."""

    def __init__(
        self, features: int, frames: int, width: int, layers: int, heads: int, dropout: float
    ) -> None:
        super().__init__()
        self.embed = nn.Linear(features, width)
        self.layers = nn.Sequential()
        for _ in range(layers):
            self.layers.append(
                nn.TransformerEncoderLayer(
                    width, heads, 4 * width, dropout, "gelu", batch_first=True, norm_first=True
                )
            )
        self.positions = nn.Parameter(torch.randn(frames, width) / width**0.5)
        self.log_scale = nn.Parameter(torch.tensor([2.0]))

    def forward(self, frames: Tensor) -> Tensor:
        """(B, T, D) -> (B, T, T): for each frame, the logits of its position."""
        tokens = self.layers(self.embed(frames))
        cosines = F.normalize(tokens, dim=-1) @ F.normalize(self.positions, dim=-1).T
        return cosines * self.log_scale.exp()


def describe(data: dict[str, Clips]) -> dict[str, Any]:
    frames, features = data["train"][0]["frames"].shape
    return {"frames": frames, "features": features}


def build_model(
    info: dict[str, Any], width: int = 64, layers: int = 3, heads: int = 4, dropout: float = 0.0
) -> OrderNet:
    if min(width, layers, heads) < 1 or width % heads or not 0 <= dropout < 1:
        raise UserError("model needs sizes above 0, heads that divide width, and 0 <= dropout < 1.")
    return OrderNet(info["features"], info["frames"], width, layers, heads, dropout)


def soft_targets(positions: Tensor, sigma: float) -> Tensor:
    """(..., T) -> (..., T, T): exp(-((i - j) / sigma)^2), scaled to sum to 1 over j."""
    places = torch.arange(positions.shape[-1], device=positions.device)
    return (-(((positions[..., None] - places) / sigma) ** 2)).softmax(-1)


def expected_positions(logits: Tensor) -> Tensor:
    places = torch.arange(logits.shape[-1], device=logits.device)
    return (logits.float().softmax(-1) * places).sum(-1)


def ranks(scores: Tensor) -> Tensor:
    return scores.argsort(stable=True).argsort()


def order_metrics(scores: Tensor, positions: Tensor) -> dict[str, Tensor]:
    """Both are (B, T). A tied pair counts as half right."""
    agreement = (scores[:, None] - scores[..., None]).sign()
    agreement = agreement * (positions[:, None] - positions[..., None]).sign()
    frames = positions.shape[1]
    tau = agreement.sum((1, 2)).mean() / (frames * (frames - 1))
    exact = (ranks(scores) == positions).float().mean()
    return {"pair_accuracy": (1 + tau) / 2, "exact_position": exact, "kendall_tau": tau}


def compute_loss(model: OrderNet, batch: Batch, sigma: float = 1.0) -> dict[str, Tensor]:
    if not sigma > 0:
        raise UserError(f"loss.sigma must be above 0, not {sigma}.")
    logits, targets = model(batch["frames"]), soft_targets(batch["position"], sigma)
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1))
    return {"loss": loss, **order_metrics(expected_positions(logits.detach()), batch["position"])}


def predict(model: OrderNet, batch: Batch) -> dict[str, Tensor]:
    guesses = ranks(expected_positions(model(batch["frames"])))
    return {"position": batch["position"], "predicted": guesses}


@torch.no_grad()
def analyze(model: OrderNet, data: dict[str, Clips], folder: Path) -> None:
    from .figures import draw_order  # matplotlib is slow to import.

    val = data["val"]
    clip = val[len(val) // 2]
    batch = {name: values[None].to(model.positions.device) for name, values in clip.items()}
    guesses = predict(model, batch)["predicted"][0].cpu()
    draw_order(clip["frames"], clip["position"], guesses, val.picture, folder / "order.png")
