"""For faults.py: dropout, BatchNorm, random augmentation, and files that checkpoints share."""

import random

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset


class Points(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, size: int) -> None:
        self.x = torch.randn(size, 32)
        self.y = self.x[:, :4].argmax(1)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        noise = torch.randn(32) * random.random() + np.random.randn()
        return self.x[index] + 0.1 * noise, self.y[index]


def build_data() -> dict[str, Points]:
    return {"train": Points(1003), "val": Points(501)}


def build_model() -> nn.Module:
    first = nn.Linear(32, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout(0.2)
    frozen = nn.Linear(512, 576).requires_grad_(False), nn.ReLU()
    return nn.Sequential(*first, *frozen, nn.Linear(576, 512), nn.ReLU(), nn.Linear(512, 4))


def compute_loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
