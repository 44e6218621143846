"""A recipe with what is hard under FSDP, on the toy recipe's data.

It has blocks, a tied weight, a bias of fewer rows than processes, a method that is not `forward`,
micro-batches with no items, and an analysis and an export that process 0 makes alone.
"""

import torch
from torch import nn

from tests import toy

build_data = toy.build_data
loss_per_micro_batch = True  # The passes that check the loss would count as visits.


def block():
    return nn.Sequential(nn.LayerNorm(7), nn.Linear(7, 7), nn.Dropout(0.1))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 7)
        self.head = nn.Linear(7, 3)
        self.gate = nn.Linear(7, 1)
        self.blocks = nn.ModuleList([block(), block(), block()])
        self.blocks[2][1].weight = self.blocks[1][1].weight

    def classify(self, x):
        x = self.first(x)
        for each in self.blocks:
            x = x + each(x).tanh()
        return self.head(x) * self.gate(x).sigmoid()


def build_model():
    return Net()


def count_items(batch):
    return (batch["y"] != 1).sum()


def compute_loss(model, batch):
    toy.visit("train" if model.training else "val")
    each = nn.functional.cross_entropy(model.classify(batch["x"]), batch["y"], reduction="none")
    return (each * (batch["y"] != 1)).sum() / count_items(batch)


def predict(model, batch):
    return {"logits": model.classify(batch["x"])}


def analyze(model, data, folder):
    torch.save(model.classify(data["val"].x), folder / "logits.pt")


def export(model, folder):
    torch.save(model.state_dict(), folder / "model.pt")
