"""Hold a recipe against a plain torch loop: on 1 and 2 processes, and across a kill.

The `code` of these functions is appended to plain_base.py, and may replace its functions. So each
run gets one fresh module, and all of the recipe is that module's own code. Long code is a file in
the variants/ folder beside its test, which reads it as text.
"""

import inspect
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support import assert_same_run, train_forked, weights

# Added code may use `tl`, which the base itself does not need.
RECIPE = Path(__file__).with_name("plain_base.py").read_text() + "\n\nimport trainlib as tl\n"
OPTIONS = "--train.shuffle false --checkpoint.every 1 --checkpoint.keep null"
SGD = "--optimizer.type SGD --optimizer.lr 0.05 --optimizer.momentum 0.9"


def write(code):
    """Write the base recipe with some code added, and return the options that train it."""
    Path("plain_recipe.py").write_text(RECIPE + code)
    return f"--recipe plain_recipe.py {OPTIONS}"


def load(code):
    """Execute the base recipe with some code added, and return its names."""
    names = {"__name__": "plain_recipe"}
    exec(RECIPE + code, names)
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
