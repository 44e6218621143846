"""A model with a buffer that grows with its inputs, and that DDP is told to ignore."""

from typing import ClassVar

import torch
from torch import nn

from tests.plain_base import layers


class Net(nn.Module):
    _ddp_params_and_buffers_to_ignore: ClassVar = ["cache"]

    def __init__(self):
        super().__init__()
        self.layers = layers()
        self.length = 0
        self.cache = nn.Buffer(torch.zeros(0), persistent=False)

    def forward(self, x):
        ids = (10 * x[:, 0].abs()).long()
        if self.length <= ids.max():
            self.length = int(ids.max()) + 1
            self.cache = torch.arange(self.length).sin()
        return self.layers(x) + self.cache[ids, None]


def build_model():
    torch.manual_seed(0)
    return Net()
