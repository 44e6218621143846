"""A layer has no optimizer, validation changes a weight, and the loss couples its samples.

The test adds this to the toy recipe.
"""

import torch
from torch import nn


def build_model():
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3))
    model[0].requires_grad_(False)
    model.second = torch.optim.SGD(model[1].parameters())
    return model


def build_optimizers(model):
    return {"head": torch.optim.SGD(model[2].parameters(), 0.1)}


def on_backward_after(model):
    model.second.step()
    model.second.zero_grad()


def on_epoch_before(model, progress):
    model[0].requires_grad_(progress.epoch >= 1)


def on_eval_after(model):
    model[2].bias.data += 0.1


def compute_loss(model, batch):
    features = model(batch["x"])
    return nn.functional.cross_entropy(features @ features.T, torch.arange(len(features)))
