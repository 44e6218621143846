"""Validation, and what it steers: the best weights, early stopping and the schedule."""

import pytest

from tests.support import (
    assert_equal,
    column,
    summary,
    train,
    train_forked,
    weights,
    write_recipe,
)


def scripted(*scores):
    """A recipe whose validations, one an epoch, score as told."""
    code = "def compute_metrics(means, outputs, progress):\n"
    code += f"    return {{'score': {scores}[progress.epoch - 1]}}\n"
    return write_recipe(code) + " --eval.metric score --eval.goal max"


def test_early_stopping_keeps_the_best_weights():
    train("run", scripted(0.2, 0.9, 0.9, 0.5, 1.0), "--train.epochs 5 --eval.patience 2")
    assert summary("run")["step"] == 52 and summary("run")["stopped_early"]
    assert (summary("run")["best"]["step"], summary("run")["best"]["value"]) == (26, 0.9)
    assert_equal(weights("run", "best"), weights("run/checkpoints/step-00000026"))
    assert_equal(weights("run"), weights("run/checkpoints/step-00000052"))


def test_the_best_survives_a_resume():
    train("run", scripted(0.9, 0.5), "--train.epochs 1")
    first = weights("run")
    train("run", scripted(0.9, 0.5), "--train.epochs 2 --resume latest")
    assert (summary("run")["best"]["value"], summary("run")["metrics"]["val/score"]) == (0.9, 0.5)
    assert_equal(weights("run", "best"), first)


def test_the_plateau_schedule_follows_the_metric():
    train("run", scripted(0.9, 0.5, 1.0), "--scheduler.type plateau --scheduler.patience 0")
    assert [column("run", "lr")[step] for step in (26, 30, 39)] == pytest.approx([1e-3, 1e-4, 1e-4])


def test_max_steps_ends_mid_epoch_with_a_validation_and_a_checkpoint():
    train("run", "--train.max_steps 17")
    assert list(column("run", "val/loss")) == [13, 17] and max(column("run", "train/loss")) == 17
    assert_equal(weights("run"), weights("run/checkpoints/step-00000017"))


def test_a_metric_that_needs_more_than_one_batch_works_on_two_processes():
    code = "def compute_metrics(means, outputs):\n    return {'last': outputs['class'][36]}"
    train_forked("run", write_recipe(code), "--eval.metric last --eval.goal max", processes=2)
    assert summary("run")["best"]["value"] in (0, 1, 2)


def test_a_metric_that_the_model_keeps_counts_each_sample_once():
    code = """
SEEN, _loss = [], compute_loss
def compute_loss(model, batch):
    SEEN.extend([] if model.training else batch["id"])
    return _loss(model, batch)
def on_eval_after(metrics):
    metrics["seen"] = len(SEEN)
    SEEN.clear()
"""
    train("run", write_recipe(code), "--eval.metric seen --eval.goal max")
    assert list(column("run", "val/seen").values()) == [37] * 3
