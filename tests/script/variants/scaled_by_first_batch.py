"""A layer that sets itself up from its first batch, and gets it wrong if that is in eval mode."""

import torch
from torch import nn

from tests.plain_base import layers


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.ones(()))
        self.calls = nn.Buffer(torch.zeros(()))
        self.register_buffer("shift", None)

    def forward(self, x):
        if self.shift is None:
            self.shift = torch.full((x.shape[1],), 0.5 if self.training else 9.0)
            self.factor.data = torch.tensor(0.7 if self.training else 9.0)
        self.calls += 1
        return x * self.factor + self.shift / self.calls.item()


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(Scale(), *layers())
