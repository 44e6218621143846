"""Added to the recipe of tests/plain.py. All that a hook may change has a part in the loss."""

import collections
import enum

import numpy as np
import torch
from torch import nn

Phase = enum.IntEnum("Phase", "EARLY LATE")


class Rows:
    power = 1

    def __init__(self, rows):
        self.rows, self.transform, self.mild = rows, nn.Tanh(), nn.Identity()
        self.order, self.offsets = list(range(len(rows))), np.zeros(8, "float32")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[self.order[index]]
        return self.transform(x) ** self.power + torch.from_numpy(self.offsets), y


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
        self.penalty, self.options, self.scale = 0.0, {"gain": 1.0}, torch.ones(())
        self.register_buffer("mask", torch.ones(1), persistent=False)
        self.phase, self.shifts = Phase.EARLY, collections.defaultdict(float)

    def forward(self, x):
        x = x / self.phase.value + self.shifts["a"]
        return super().forward(x) * self.options["gain"] * self.scale * self.mask


DATA = build_data()  # noqa: F821
WEIGHT = 1.0
RECENT = collections.deque([0.0], 3)
layers = Net
TRAIN = DATA["train"] = Rows(DATA["train"])


def build_data():
    return DATA


def compute_loss(model, batch):
    fit = nn.functional.mse_loss(model(batch[0]) + sum(RECENT), batch[1])
    return WEIGHT * fit + model.penalty * model[0].weight.square().sum()


def on_epoch_before(model, progress):
    global WEIGHT
    if progress.epoch == 1:
        pass  # at_epoch


def on_step_before(model, progress):
    global WEIGHT
    if progress.step == 2:
        pass  # at_step
