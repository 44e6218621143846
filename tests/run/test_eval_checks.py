"""Mode eval repeats what the run recorded, or stops."""

import pytest

import trainlib as tl
from tests.plain import write
from tests.support import main, summary, train

FROM_OUTSIDE = """
import os
def compute_loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1] + float(os.environ.get("SHIFT", 0)))
"""
TABLE = """
import os
def build_data({}, unused=0):
    x = torch.randn(int(os.environ.get("ROWS", 60)), 8)
    train, val = torch.utils.data.random_split(TensorDataset(x, x[:, :1]), [0.8, 0.2])
    return {{"train": train, "val": {}}}
"""
NOISE = """
import numpy as np
KEPT = np.random.default_rng()
def compute_loss(model, batch): return nn.functional.mse_loss(model(batch[0]) + {}, batch[1])
"""


def score(*options):
    return main("--mode eval --output_dir run", *options)["metrics"]


@pytest.mark.parametrize("weights", ["best", "last"])
def test_another_loss_from_the_same_weights_stops_unless_it_is_accepted(weights, monkeypatch):
    train("run", write(FROM_OUTSIDE))
    recorded = score("--eval.weights", weights)
    monkeypatch.setenv("SHIFT", "1")
    with pytest.raises(tl.UserError, match="(?s)the run recorded.*--output_dir run.*latest"):
        score("--eval.weights", weights)
    assert score("--eval.weights", weights, "--resume latest") != recorded


def test_a_teacher_that_was_trained_further_stops_an_evaluation():
    train("source", write(""))
    code = """
def build_frozen(model): return __import__("copy").deepcopy(model)
def compute_loss(model, batch, frozen): return (model(batch[0]) - frozen(batch[0])).square().mean()
"""
    train("run", write(code), "--init_from source")
    train("source", write(""), "--resume latest --train.epochs 9 --optimizer.lr 0.1")
    with pytest.raises(tl.UserError, match="the run recorded"):
        score()


@pytest.mark.parametrize("noise", ["KEPT.normal()", "np.random.default_rng().normal()"])
def test_a_loss_with_noise_need_not_repeat(noise):
    train("run", write(NOISE.format(noise)))
    assert score() != summary("run")["best"]["metrics"]


def test_nor_need_one_whose_generator_happens_to_give_the_same_twice(monkeypatch):
    monkeypatch.setenv("SHIFT", "0")
    coin = "KEPT.integers(1) + int(__import__('os').environ['SHIFT'])"
    train("run", write(NOISE.format(coin)))
    monkeypatch.setenv("SHIFT", "1")
    assert score() != summary("run")["best"]["metrics"]


def test_seeded_noise_repeats_and_in_other_batches_need_not():
    train("run", write(NOISE.format("torch.randn(())")))
    assert score() == summary("run")["best"]["metrics"] != score("--eval.batch_size 3")


def test_weights_that_a_hook_changed_after_the_last_validation_need_not_repeat_it():
    train("run", write("def on_run_after(model): model[0].weight.data.mul_(2)"))
    assert score("--eval.weights last") != summary("run")["metrics"]


def test_what_the_recipe_draws_as_it_is_imported_is_the_same_in_each_launch():
    code = "MIX = torch.randn(8, 8)\ndef compute_loss(model, b): return model(b[0] @ MIX).std()"
    train("run", write(code))
    assert score() == summary("run")["best"]["metrics"]
    assert tl.load_run("run")


@pytest.mark.parametrize("parameter", ["val=True", "run_mode"])
def test_a_table_that_has_grown_stops_an_evaluation_unless_a_setting_asks_for_other_data(
    parameter, monkeypatch
):
    train("run", write(TABLE.format(parameter, "val")))
    monkeypatch.setenv("ROWS", "61")
    with pytest.raises(tl.UserError, match="samples of 'val'"):
        score()
    assert score("--data.unused 1")


def test_a_seed_that_cuts_the_splits_anew_stops_an_evaluation():
    train("run", write(TABLE.format("val=True", "val")))
    with pytest.raises(tl.UserError, match="samples of 'val'"):
        score("--seed 1")


def test_a_recipe_may_build_another_split_for_mode_eval():
    train("run", write(TABLE.format("run_mode", "val if run_mode == 'train' else train")))
    assert score() != summary("run")["best"]["metrics"]
