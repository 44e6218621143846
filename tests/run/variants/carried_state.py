"""A model that carries small state from pass to pass, and has a cache too large to save."""

import torch
from torch import nn


class Net(nn.Linear):
    def __init__(self):
        super().__init__(8, 1)
        self.calls = 0
        self.generator = torch.Generator().manual_seed(0)
        self.cache = nn.Module()
        self.memory = nn.Module()
        self.memory.hidden = None
        self.memory.total = torch.zeros(())
        self.cache.length = 0
        self.cache.ones = None

    def forward(self, x):
        if self.cache.length < len(x):
            self.cache.length = len(x)
            self.cache.ones = torch.ones(2**19, 1)
        if self.training:
            self.calls += 1
            x = x + torch.randn(x.shape, generator=self.generator) / self.calls
            if self.memory.hidden is not None:
                x = x + self.memory.hidden + self.memory.total
            self.memory.hidden = x.mean(0)
            self.memory.total += 0.01
        return super().forward(x) * self.cache.ones[: len(x)]


def build_model():
    torch.manual_seed(0)
    return Net()
