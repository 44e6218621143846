"""A recipe that is quick, and draws from every global generator.

TOY_FAULT="<what> <where> <count> [<rank>]" makes it misbehave when it gets there that many times.
"""

import os
import random
import signal
import sys
import time
from collections import Counter

import numpy as np
import torch
from torch import nn

_visits = Counter()
loss_per_micro_batch = True  # The passes that check the loss would count as visits.


def visit(where):
    _visits[where] += 1
    what, at, count, *rank = os.environ.get("TOY_FAULT", "- - 0").split()
    if (at, int(count)) != (where, _visits[where]) or rank not in ([], [os.environ.get("RANK")]):
        return None
    if what == "raise":
        raise ZeroDivisionError("the toy broke")
    if what == "oom":
        torch.empty(2**50)
    if what == "hang":
        print("hanging", flush=True)
        time.sleep(600)
    if what.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, what))
    return what


def _visit_disk(event, arguments):
    if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod"):
        visit("disk")


if " disk " in os.environ.get("TOY_FAULT", ""):
    sys.addaudithook(_visit_disk)


class Points:
    def __init__(self, size, seed, noise):
        self.x = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))
        self.y = (self.x[:, 0] > 0).long() + (self.x[:, 1] > 0).long()
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        jitter = torch.randn(6) + np.random.randn() + random.random()
        return {"x": self.x[index] + self.noise * jitter, "y": self.y[index], "id": f"n°{index}"}


def build_data(size: int = 203, val_size: int = 37, noise: float = 0.1):
    return {"train": Points(size, 1, noise), "val": Points(val_size, 2, 0.0)}


def describe(data):
    return {"classes": 3}


def build_model(info, width: int = 16, dropout: float = 0.2, norm: bool = True, extra: int = 0):
    middle = nn.BatchNorm1d(width) if norm else nn.Identity()
    head = nn.Linear(width, info["classes"] + extra)
    return nn.Sequential(
        nn.Linear(6, width, bias=not norm), middle, nn.Tanh(), nn.Dropout(dropout), head
    )


def compute_loss(model, batch):
    is_nan = visit("train" if model.training else "val") == "nan"
    logits = model(batch["x"] * (float("nan") if is_nan else 1))
    fit = nn.functional.cross_entropy(logits, batch["y"])
    return {"loss": fit, "fit": fit, "accuracy": (logits.argmax(1) == batch["y"]).float().mean()}


def predict(model, batch):
    return {"id": batch["id"], "class": model(batch["x"]).argmax(1)}


def on_step_before():
    time.sleep(float(os.environ.get("TOY_DELAY", 0)))


@torch.no_grad()
def on_epoch_before(model):
    model[-1].bias.add_(0.01 * torch.randn(()))  # So that a lost or repeated hook shows.


@torch.no_grad()
def on_epoch_after(model, metrics):
    model[-1].weight.mul_(1 - 0.01 * torch.rand(()))
