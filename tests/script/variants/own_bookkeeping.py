"""A model whose forward pass sets plain attributes: a counter, a cache and a layer."""

import torch
from torch import nn

from tests.plain_base import layers


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()
        self.passes = 0
        self.rows = None
        self.squash = None

    def forward(self, x):
        self.passes += self.training
        if self.rows != len(x):
            self.rows = len(x)
            self.cache = {"ones": torch.ones(len(x), 1)}
        if self.squash is None:
            self.squash = nn.Tanh()
        if not self.training:
            self.last = x
        return self.squash(self.layers(x)) * self.cache["ones"] * self.passes / 10


def build_model():
    torch.manual_seed(0)
    return Net()


def analyze(model, data, folder):
    assert not hasattr(model, "last")
