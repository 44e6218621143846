"""A small head on a frozen base of 1 MB, which is read from base.pt in the current folder."""

import os
import random
from pathlib import Path

import torch
from torch import nn

from tests import toy
from tests.toy import build_data, compute_loss, predict  # noqa: F401

loss_per_micro_batch = True


def build_model(repeats: bool = True, freezes: bool = True):
    base = nn.Sequential(nn.Linear(6, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh())
    base.load_state_dict(torch.load("base.pt"))
    base.name_or_path = "my-base"
    if not repeats:
        nn.init.constant_(base[0].bias, random.SystemRandom().random())
    return nn.Sequential(base.requires_grad_(not freezes), nn.Linear(512, 3))


def on_step_before(model, progress):
    if progress.step == int(os.environ.get("THAW_AT", -1)):
        model[0][2].weight.requires_grad_(True)
        if "LOSE_BEST" in os.environ:
            Path("run/best.safetensors").unlink()
    toy.visit("step")


def compute_metrics(means, outputs, progress):
    return {"age": progress.step}  # By this metric, the first weights stay the best.


def export(model, folder):
    torch.save(model.state_dict(), folder / "weights.pt")
