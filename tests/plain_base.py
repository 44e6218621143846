"""A recipe with no random draws in training, so that a plain torch loop can match it."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.toy import visit


def build_data(val=True):
    """Return 56 samples, or 4 steps with a short last one. Validation has wider inputs."""
    x = torch.randn(72, 8, generator=torch.Generator().manual_seed(1))
    y = x.sin().sum(1, keepdim=True)
    held_out = TensorDataset(3 * x[56:], y[56:]) if val else None
    return {"train": TensorDataset(x[:56], y[:56]), "val": held_out}


def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))


def build_model():
    torch.manual_seed(0)
    return layers()


def compute_loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def on_step_after():
    visit("step")
