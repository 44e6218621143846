"""The README's first recipe, for train.py and for the scripts of scripts.py."""

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset, random_split


def build_data(samples: int = 5000) -> dict[str, Dataset[tuple[Tensor, ...]]]:
    x = torch.randn(samples, 8)
    train, val = random_split(TensorDataset(x, x.sin().sum(1, keepdim=True)), [0.9, 0.1])
    return {"train": train, "val": val}


def build_model(width: int = 64) -> nn.Module:
    return nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 1))


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    x, y = batch
    return nn.functional.mse_loss(model(x), y)
