"""`train.skip_steps` leaves an update out, and is part of what makes a run this run."""

from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.support import (
    EVERYTHING,
    OWN_STEP,
    assert_equal,
    assert_same_run,
    column,
    edit_script,
    train,
    train_forked,
    weights,
    write_recipe,
)

pytestmark = pytest.mark.slow

SHORT = "--train.max_steps 8 --checkpoint.every 1 --checkpoint.keep null"


@pytest.mark.parametrize(
    ("code", "how"),
    [("", {}), (OWN_STEP, {"processes": 2})],
    ids=["train.py", "own step on 2 processes"],
)
def test_a_skipped_step_leaves_weights_buffers_optimizer_and_average_alone(code, how):
    options = "--train.skip_steps 5 --train.ema_decay 0.5 --scheduler.type linear --log.every 1"
    train_forked("run", write_recipe(code), SHORT, options, **how)
    for name in ("model", "optimizer", "ema"):
        before, at, after = (weights(f"run/checkpoints/step-0000000{n}", name) for n in (4, 5, 6))
        assert_equal(at, before)
        assert not any(torch.equal(at[key], after[key]) for key in at if "weight" in key)
    assert list(column("run", "train/loss")) == [1, 2, 3, 4, 6, 7, 8]
    assert column("run", "lr")[6] == pytest.approx(1e-3 * (1 - 5 / 8))


def test_it_gives_the_weights_of_a_run_that_dropped_that_step_as_not_finite():
    train_forked("dropped", "--train.on_nonfinite skip", fault="nan train 13")
    assert_equal(weights(train("run", "--train.skip_steps 13")), weights("dropped"))


def test_it_is_the_same_on_any_number_of_processes():
    options = f"{EVERYTHING} {SHORT} --model.norm false --train.skip_steps 1,5,8"
    train_forked("three", options, processes=3)
    torch.testing.assert_close(weights(train("one", options)), weights("three"))


def test_hooks_are_called_unless_they_ask_for_the_steps_results():
    code = """
def on_step_before(progress):
    open("steps", "a").write(f"{progress.step + 1}")
def on_step_after(loss):
    open("steps", "a").write(f"{loss.isfinite().item()} ")
"""
    train("run", write_recipe(code), "--train.max_steps 3 --train.skip_steps 2")
    assert Path("steps").read_text() == "1True 23True "


def test_it_is_part_of_the_runs_identity_and_cannot_change_the_past():
    train("whole", "--train.skip_steps [30,5]")
    train_forked("run", "--train.skip_steps 5", fault="SIGTERM train 20")
    with pytest.raises(tl.UserError, match=r"train.skip_steps: \[5\] -> \[5, 30\]"):
        train("run", "--train.skip_steps 5,30")
    with pytest.raises(tl.UserError, match="cannot leave out step 20: its update is in"):
        train("run", "--train.skip_steps 5,20 --resume latest")
    assert_same_run(train("run", "--train.skip_steps 5,30 --resume latest"), "whole")


def test_a_loop_that_would_ignore_it_is_stopped_before_it_saves():
    own_loop = """def own_loop(model, loader, optimizer, accelerator, *, progress, hooks, **_):
    for batch in loader:
        train_step(model, batch, optimizer, accelerator)
        progress.advance()
        hooks.run_jobs(progress)


def train("""
    script = edit_script({"def train(": own_loop, "tl.train_one_epoch(": "own_loop("})
    statuses, output = train_forked(
        "run", SHORT, "--train.skip_steps 3", script=script, succeeds=False
    )
    assert statuses == [2] and "has not left out step 3" in output
    assert tl.find_checkpoint("run").name == "step-00000002"


def test_steps_that_the_run_does_not_have_are_named(capsys):
    with pytest.raises(tl.UserError, match="counts steps from 1"):
        train("run", "--train.skip_steps 0")
    with pytest.raises(tl.UserError, match=r"train\.skip_steps must be a whole number"):
        train("run", "--train.skip_steps 1ep")
    train("run", "--train.skip_steps 40")
    assert "has 40, but the run ends at step 39" in capsys.readouterr().out
