"""A recipe in which each thing that a hook may change has a part in the loss."""

import collections
import enum

import numpy as np
import torch
from torch import nn

from tests.plain_base import build_data as build_plain_data

Phase = enum.IntEnum("Phase", "EARLY LATE")


class Rows:
    power = 1

    def __init__(self, rows):
        self.rows = rows
        self.transform = nn.Tanh()
        self.mild = nn.Identity()
        self.order = list(range(len(rows)))
        self.offsets = np.zeros(8, "float32")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[self.order[index]]
        return self.transform(x) ** self.power + torch.from_numpy(self.offsets), y


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
        self.penalty = 0.0
        self.options = {"gain": 1.0}
        self.scale = torch.ones(())
        self.register_buffer("mask", torch.ones(1), persistent=False)
        self.phase = Phase.EARLY
        self.shifts = collections.defaultdict(float)

    def forward(self, x):
        x = x / self.phase.value + self.shifts["a"]
        return super().forward(x) * self.options["gain"] * self.scale * self.mask


WEIGHT = 1.0
RECENT = collections.deque([0.0], 3)
DATA = build_plain_data()
TRAIN = DATA["train"] = Rows(DATA["train"])


def build_data():
    return DATA


def build_model():
    torch.manual_seed(0)
    return Net()


def compute_loss(model, batch):
    fit = nn.functional.mse_loss(model(batch[0]) + sum(RECENT), batch[1])
    return WEIGHT * fit + model.penalty * model[0].weight.square().sum()
