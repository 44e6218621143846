import os
import re
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

from tests.support import RELEASED_SCRIPT, ROOT, edit_script, words, write_recipe
from trainlib.cli.lr import falling_range as find_range
from trainlib.cli.main import main

RATES = np.geomspace(1e-6, 10, 141)
NOISE = np.random.default_rng(0).normal(0, 0.05, 141)


def falling_range(losses):
    return find_range(list(RATES[: len(losses)]), list(losses))


@pytest.mark.parametrize("offset", [1, -50])
def test_the_range_runs_from_a_quarter_of_the_fall_to_a_quarter_of_the_rise(offset):
    # The loss falls by 1 between the rates 1e-4 and 1e-2, and rises by 1 again until the rate 1.
    losses = offset + np.interp(np.log10(RATES), [-4, -2, 0], [1, 0, 1])
    assert np.log10(falling_range(losses)) == pytest.approx([-3.5, -1.5], abs=0.11)


@pytest.mark.parametrize("losses", [2 + NOISE, np.ones(141), RATES + NOISE, [3, 2, 1]])
def test_a_curve_that_does_not_fall_has_no_range(losses):
    assert falling_range(losses) is None


def test_a_loss_that_falls_to_the_last_step_has_its_range_end_there():
    assert falling_range(np.linspace(2, 1, 81))[1] == pytest.approx(0.01)


def command(capfd, *arguments, script=ROOT / "train.py", draw=False):
    drawing = nullcontext() if draw else patch("trainlib.cli.lr._draw")
    with drawing, pytest.raises(SystemExit) as caught:
        main(words("lr --script", script, "--train.batch_size 64", *arguments))
    return caught.value.code, "".join(capfd.readouterr())


# Gradient descent on 50 (w - noise)^2 converges below a rate of 0.02, and diverges above it.
BOWL = """
del on_epoch_before, on_epoch_after
def build_model():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return model
def compute_loss(model, batch):
    return 50 * (model.weight - 0.05 * torch.randn(())).square().sum()
"""
SHORT = f"--steps 22 --max-lr {RATES[21]}"
NOTING = """
def on_backward_after(optimizer):
    with open("rates", "a") as file:
        print(*(group["lr"] for group in optimizer.param_groups), file=file)
"""


@pytest.mark.slow
def test_the_range_ends_where_descent_diverges_and_only_the_picture_is_left(capfd):
    tracked = "--log.trackers no.such.Tracker --output_dir run --resume latest"
    status, output = command(capfd, write_recipe(BOWL), "--optimizer.type SGD", tracked, draw=True)
    assert status == 0 and "the loss diverged" in output
    low, high = map(float, re.search(r"rates from (\S+) to (\S+)\.", output).groups())
    assert low < 0.002 and 0.02 <= high < 0.05 and "--optimizer.lr" not in output
    assert set(os.listdir()) - {"__pycache__"} == {"mine.py", "lr.png"}
    assert Image.open("lr.png").width > 500


OWN_STEP = """
def build_optimizers(model, lr):
    first, last = model[0].parameters(), model[1:].parameters()
    return {"a": torch.optim.SGD(first, lr), "b": torch.optim.Adam(last, lr / 10)}
def train_step(model, batch, optimizers):
    loss = compute_loss(model, batch)["loss"]
    optimizers.zero_grad()
    loss.backward()
    optimizers["a"].step(), optimizers["b"].step()
    return loss
"""
GROUPS = "--optimizer.paramwise_options.bias_lr_mult 0.1 --scheduler.type cosine"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "options"),
    [
        ("", GROUPS),
        ("def on_step_before(optimizer): tl.set_lr(optimizer, 1)", GROUPS),
        (OWN_STEP, ""),
        ("", "--optimizer.type Muon --optimizer.lr 0.01 --optimizer.rest.type AdamW"),
    ],
    ids=["groups", "a hook that sets it", "own step", "Muon"],
)
def test_the_rates_rise_evenly_and_keep_their_ratios(capfd, code, options):
    options += " --optimizer.rest.lr 1e-3" * ("Muon" in options)
    command(capfd, write_recipe(code + NOTING), options, SHORT)
    rates = np.unique(np.loadtxt("rates"), axis=0)
    np.testing.assert_allclose(rates.max(1), RATES[:22])
    np.testing.assert_allclose(rates.min(1), RATES[:22] / 10)


@pytest.mark.slow
def test_a_copied_scripts_own_step_and_second_optimizer_are_followed(capfd):
    changes = {
        '"loader": loader}': '"loader": loader, "second": build_second(model)}',
        "def train_step(": "def build_second(model):\n    global second\n"
        "    return (second := torch.optim.SGD(model.parameters(), 0.002))\n"
        "def train_step(",
        "    compute_gradients()\n": "    compute_gradients()\n    second.step()\n"
        "    print(second.param_groups[0]['lr'], file=open('rates', 'a'))\n",
    }
    command(capfd, write_recipe(""), SHORT, script=edit_script(changes))
    np.testing.assert_allclose(np.loadtxt("rates"), 2 * RATES[:22])


@pytest.mark.slow
def test_a_script_may_train_something_else_before_its_loop(capfd):
    teacher = "    import torch; torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()\n"
    script = RELEASED_SCRIPT.read_text()
    assert script.count("    # Train.") == 1
    Path("own.py").write_text(script.replace("    # Train.", teacher + "    # Train."))
    assert "after 22 steps" in command(capfd, write_recipe(""), SHORT, script="own.py")[1]


STEP_SETS_IT = OWN_STEP.replace("    return loss", "    tl.set_lr(optimizers, 1)\n    return loss")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "options", "status", "message"),
    [
        ("", "--max-lr 1e-5 --steps 30", 1, "never falls"),
        ("def on_step_after(progress): 1 / (progress.step - 5)", "", 1, "ZeroDivisionError"),
        ("def on_step_before(): 1 / 0", "", 1, "Traceback"),
        (STEP_SETS_IT, "", 2, "sets the learning rate itself"),
        (OWN_STEP.replace("return loss", "return {'fit': loss}"), "", 2, "'loss'"),
        ("", "--optimizer.lr 0", 2, "optimizer.lr"),
        ("", "--model.widht 3", 2, "width"),
        ("", "--min-lr 1 --max-lr 0.1", 2, "--min-lr"),
        ("", "--steps 3", 2, "--steps"),
        ("", "--script none.py", 2, "none.py"),
        ("", "--plot lr.txt", 2, "lr.txt"),
    ],
    ids=range(11),
)
def test_it_says_why_there_is_no_range(capfd, code, options, status, message):
    found, output = command(capfd, write_recipe(code), options)
    assert found == status and message in output and "at rates from" not in output
