"""When a validation or an analysis raises or is stopped, the steps before it are saved."""

import runpy
from pathlib import Path

import pytest

import trainlib as tl
from tests.plain import write
from tests.support import ROOT, assert_same_run, summary, train, train_forked

FAILING = {
    "the loss": """
def compute_loss(model, batch):
    assert model.training or not is_due()
    return nn.functional.mse_loss(model(batch[0]), batch[1])
""",
    "metrics": """
def compute_metrics(means, outputs):
    assert not is_due()
    return {}
""",
    "analyze": "def analyze(model, data, folder): assert not is_due()",
    "swapped weights": """
def on_eval_before(model): model[0].weight.data.mul_(2)
def on_eval_step_after(): assert not is_due()
def on_eval_after(model): model[0].weight.data.div_(2)
""",
}
IS_DUE = """
import os
STEP = 0
def on_step_after(progress):
    global STEP
    STEP = progress.step
def is_due(): return STEP == 8 and "FAIL" in os.environ
"""
FORGIVE = """
def forgive():
    try: yield
    except AssertionError: pass
"""
OPTIONS = "--checkpoint.every null --analyze.every 1ep --train.ema_decay 0.9"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "processes"),
    [*((part, 1) for part in FAILING), ("the loss", 2), ("metrics", 2), ("analyze", 2)],
)
def test_the_run_is_saved_and_continues_as_if_nothing_had_failed(part, processes):
    options = write(IS_DUE + FAILING[part]), OPTIONS, "--eval.batch_size 8"
    statuses, output = train_forked("run", *options, processes=processes, succeeds=False, FAIL=1)
    assert 0 not in statuses and "AssertionError" in output
    assert summary("run")["status"] == "failed"
    assert "Resuming at step 8" in train_forked("run", *options, processes=processes)[1]
    train_forked("whole", *options, processes=processes)
    assert_same_run("run", "whole")


@pytest.mark.system
def test_a_validation_that_fails_on_one_process_alone_ends_the_run_without_a_hang():
    code = IS_DUE + FAILING["the loss"].replace(
        "is_due()", "(is_due() and os.getenv('RANK') == '1')"
    )
    statuses, output = train_forked("run", write(code), processes=2, succeeds=False, FAIL=1)
    assert 0 not in statuses and "AssertionError" in output


def test_a_step_that_raises_is_not_saved(monkeypatch):
    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(AssertionError):
        train("run", write(IS_DUE + "def on_backward_after(): assert not is_due()"), OPTIONS)
    assert tl.find_checkpoint("run") is None


def test_nor_is_it_after_a_failed_validation_that_the_script_has_caught(monkeypatch):
    script = (ROOT / "train.py").read_text()
    forgiving = "@__import__('contextlib').contextmanager(forgive)()\n        def validate("
    Path("mine.py").write_text(script.replace("def validate(", forgiving) + FORGIVE)
    code = IS_DUE + FAILING["metrics"] + "def on_backward_after(): assert STEP != 9"
    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(AssertionError):
        runpy.run_path("mine.py")["main"](f"{write(code)} {OPTIONS} --output_dir run".split())
    assert summary("run")["status"] == "failed" and tl.find_checkpoint("run") is None


def test_a_row_that_is_lost_does_not_make_the_next_one_of_its_step_appear_twice(monkeypatch):
    code = IS_DUE + FAILING["metrics"] + "def on_backward_after(): assert STEP != 8 or not STOP"
    options = write(code + "\nSTOP = 'STOP' in os.environ"), OPTIONS
    for variable in ("FAIL", "STOP"):  # It saves before step 8's validation, and dies after it.
        with monkeypatch.context() as patch, pytest.raises(AssertionError):
            patch.setenv(variable, "1")
            train("run", *options)
        if variable == "FAIL":
            Path("run/metrics.jsonl").unlink()
    train("run", *options)
    assert [row["step"] for row in tl.read_history("run") if "val/loss" in row].count(8) == 1
