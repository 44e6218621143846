"""Two encoders, and a loss that compares each sample with the rest of its batch."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def build_data():
    # 51 samples leave a last batch of 3, so that some processes have only fillers.
    x = torch.randn(88, 8, generator=torch.Generator().manual_seed(1))
    y = x.sin()
    return {"train": TensorDataset(x[:51], y[:51]), "val": TensorDataset(x[51:], y[51:])}


def build_model():
    torch.manual_seed(0)
    model = nn.ModuleDict({"a": nn.Linear(8, 6), "b": nn.Linear(8, 6), "head": nn.Linear(6, 6)})
    model.scale = nn.Parameter(torch.ones(1))
    return model


def compute_features(model, batch):
    return {"a": model["a"](batch[0]), "b": model["b"](batch[1]), "odd": batch[0][:, 0] > 0}


def compute_joint_loss(model, features):
    scores = model["head"](features["a"]) @ features["b"].T * model.scale.exp()
    scores = scores + features["odd"] * torch.linspace(0, 1, len(scores))  # The order counts.
    own = torch.arange(len(scores))
    hits = (scores.argmax(1) == own).float()
    return {"loss": nn.functional.cross_entropy(scores, own), "hit": hits.mean(), "hits": hits}
