"""A buffer carries state from step to step, and validation resets it.

The test adds this to the toy recipe.
"""

import torch
from torch import nn


class Net(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("carried", torch.zeros(16, 6))

    def on_epoch_before(self):
        self.carried.zero_()

    on_eval_before = on_epoch_before


def build_model():
    return Net()


def compute_loss(model, batch):
    places = [int(name[2:]) % 16 for name in batch["id"]]
    logits = model(batch["x"] + model.carried[places])
    model.carried[places] = batch["x"]
    return nn.functional.cross_entropy(logits, batch["y"])
