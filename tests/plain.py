"""Hold a recipe against a plain torch loop: on 1 and 2 processes, and across a kill."""

import inspect
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support import assert_same_run, train_forked, weights

# 56 samples are 4 steps an epoch, the last of them short. Validation has wider inputs.
RECIPE = """
import torch, trainlib as tl
from torch import nn
from torch.utils.data import TensorDataset
from tests.toy import visit

def build_data(val=True):
    x = torch.randn(72, 8, generator=torch.Generator().manual_seed(1))
    y = x.sin().sum(1, keepdim=True)
    held_out = TensorDataset(3 * x[56:], y[56:]) if val else None
    return {"train": TensorDataset(x[:56], y[:56]), "val": held_out}

def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

def build_model():
    torch.manual_seed(0)
    return layers()

def compute_loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])

def on_step_after():
    visit("step")
"""
OPTIONS = "--train.shuffle false --checkpoint.every 1 --checkpoint.keep null"
SGD = "--optimizer.type SGD --optimizer.lr 0.05 --optimizer.momentum 0.9"


def write(code):
    """The recipe above with some code added. Returns the options that train it."""
    Path("plain_recipe.py").write_text(RECIPE + code)
    return f"--recipe plain_recipe.py {OPTIONS}"


def load(code):
    exec(RECIPE + code, names := {"__name__": "plain_recipe"})
    return SimpleNamespace(**names)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def usual_update(model, optimizer, closure):
    closure()
    optimizer.step()


def plain_loop(code, build_optimizer=sgd, *, update=usual_update, clip=None, epochs=3):
    """The model after a loop that knows nothing of trainlib, and never validates."""
    recipe = load(code)
    data, model = recipe.build_data()["train"], recipe.build_model()
    optimizer, progress = build_optimizer(model), SimpleNamespace(step=0, epoch=0)
    offered = {"model": model, "optimizer": optimizer, "progress": progress}

    def fire(name):
        if hook := getattr(recipe, name, None):
            hook(**{key: offered[key] for key in inspect.signature(hook).parameters})

    for progress.epoch in range(epochs):
        fire("on_epoch_before")
        for batch in torch.utils.data.DataLoader(data, 16):

            def closure(batch=batch):
                model.zero_grad()
                loss = recipe.compute_loss(model, batch)
                loss.backward()
                if clip:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
                return loss

            fire("on_step_before")
            update(model, optimizer, closure)
            progress.step += 1
        fire("on_epoch_after")
    return model


def assert_trains_like(model, code, options=SGD, *, on_two=True, killed_after=6, **tolerance):
    """Leaves the runs "one", "two" and "killed". Returns what the first printed."""
    options = f"{write(code)} {options}"
    _, output = train_forked("one", options)
    torch.testing.assert_close(weights("one"), dict(model.state_dict()), **tolerance)
    processes = 2 if on_two else 1
    if on_two:
        train_forked("two", options, processes=2)
        torch.testing.assert_close(weights("two"), dict(model.state_dict()), **tolerance)
    fault = f"SIGKILL step {killed_after + 1}"
    assert 0 not in train_forked("killed", options, processes=processes, fault=fault)[0]
    _, resumed = train_forked("killed", options, processes=processes)
    assert f"Resuming at step {killed_after}" in resumed
    assert_same_run("killed", "two" if on_two else "one")
    return output
