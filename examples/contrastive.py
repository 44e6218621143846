"""Contrastive pre-training (SimCLR) on the bundled images. See docs/contrastive.md.

accelerate launch train.py --recipe examples/contrastive.py --train.batch_size 256
"""

from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import trainlib as tl

SAMPLE = Path(__file__).parent.parent / "recipes/images/sample"


def build_data(path: str = str(SAMPLE)) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for split in ("train", "val"):
        rows = datasets.Dataset.from_parquet(f"{path}/{split}.parquet")[:]
        images = torch.from_numpy(np.stack(rows["image"]))[:, None] / 255  # (N, 1, 28, 28)
        data[split] = TensorDataset(images, torch.tensor(rows["label"]))
        data[split].content_hash = tl.hash_files(f"{path}/{split}.parquet")
    return data


class Encoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((1, width), (width, 2 * width), (2 * width, 4 * width)):
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(4, outputs), nn.ReLU()]
        self.backbone = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * width, 128))
        self.projection = nn.Sequential(nn.ReLU(), nn.Linear(128, 64))
        self.log_scale = nn.Parameter(torch.tensor([2.0]))  # Of one over the temperature.


def build_model(width: int = 16) -> Encoder:
    return Encoder(width)


def random_view(images: Tensor) -> Tensor:
    """Each image zoomed, shifted, mirrored and dimmed in its own way."""
    zoom, x, y, mirror, gain = torch.rand(5, len(images), device=images.device)
    size, zero = 0.6 + 0.4 * zoom, torch.zeros_like(zoom)
    rows = [size * (mirror - 0.5).sign(), zero, 0.4 * x - 0.2, zero, size, 0.4 * y - 0.2]
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), [*images.shape], align_corners=False)
    return F.grid_sample(images, grid, align_corners=False).mul((0.5 + gain).view(-1, 1, 1, 1))


def compute_features(model: Encoder, batch: list[Tensor]) -> dict[str, Tensor]:
    """For one micro-batch: two views of each image, as unit vectors."""
    views = {name: model.backbone(random_view(batch[0])) for name in ("first", "second")}
    return {name: F.normalize(model.projection(view)) for name, view in views.items()}


def compute_joint_loss(model: Encoder, features: dict[str, Tensor]) -> dict[str, Tensor]:
    """For the whole batch: each view must find its partner among all the other views."""
    views = torch.cat([features["first"], features["second"]])  # (2B, 64)
    places = torch.arange(len(views), device=views.device)
    scores = views @ views.T * model.log_scale.exp()
    scores = scores.masked_fill(places[:, None] == places, -torch.inf)
    partners = places.roll(len(views) // 2)
    found = scores.argmax(1) == partners
    return {"loss": F.cross_entropy(scores, partners), "found": found.float().mean()}


def predict(model: Encoder, batch: list[Tensor]) -> dict[str, Tensor]:
    return {"embedding": F.normalize(model.backbone(batch[0])), "label": batch[1]}


def compute_metrics(means: dict[str, float], outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """How often an image's nearest neighbour has its class. Training never sees the labels."""
    embeddings, labels = outputs["embedding"], outputs["label"]
    nearest = (embeddings @ embeddings.T).fill_diagonal_(-1).argmax(1)
    return {"neighbour": (labels[nearest] == labels).float().mean()}
