"""Mistakes in the settings or the recipe are named."""

from pathlib import Path

import pytest

import trainlib as tl
from tests.support import (
    TOY,
    summary,
    train,
    train_forked,
    write_recipe,
)


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("--data.sise 5", "", "'data.sise'. Did you mean 'size'"),
        ("--model.widht 5", "", "'model.widht'. Did you mean 'width'"),
        ("--loss.alpa 1", "def compute_loss(model, batch, alpha=1): ...", "Did you mean 'alpha'"),
        ("--loss.alpha x", "def compute_loss(model, batch, alpha=1): ...", "loss.alpha must be a"),
        ("--optimizer.weight_decy 1", "", "Did you mean 'weight_decay'"),
        ("--scheduler.warmpu 1", "", "Did you mean 'warmup'"),
        ("--scheduler.total_steps 5", "", "scheduler.total_steps"),
        ("--optimizer.model 5", "", "optimizer.model"),
        ("--model.width wide", "", "model.width must be a whole number"),
        ("--data.size 0", "", "'train' split is empty"),
        ("--data.val_size 0", "", "'val' split is empty"),
        ("--eval.metric acuracy --eval.goal max", "", "Did you mean 'accuracy'"),
        ("--eval.metric accuracy", "", "Set eval.goal"),
        ("--eval.split test", "", "no 'test' split"),
        (
            "--eval.patience 2",
            "def build_data(): return {'train': Points(9, 0, 0)}",
            "no 'val' split",
        ),
        ("--train.precision fp16", "", "fp16 is not supported on cpu"),
        ("--train.compile fast", "", "Unknown compile backend"),
        ("--log.trackers wanb", "", "Did you mean 'wandb'"),
        ("--log.trackers clearml", "", "clearml is not installed"),
        ("--init_from nothing.pt", "", "nothing.pt does not exist"),
        ("--resume lates", "", "Did you mean 'latest'"),
        ("--recipe mien.py", "", "does not exist. Did you mean 'mine.py'"),
        ("--mode eval", "", "no weights in out/run"),
        (
            "",
            "compute_los = compute_loss\ndel compute_loss",
            r"no compute_loss\(model, batch\).*'compute_los'",
        ),
        ("", "def compute_loss(batch): ...", r"must take \(model, batch\)"),
        ("", "def compute_loss(model, batch): return 1.0", "must be a tensor"),
        ("", "def build_data(): return [1]", "must return a mapping"),
        ("", "def build_model(): ...", "must return an nn.Module"),
        ("", "def describe(data): return {'a': {1}}", "JSON"),
        ("", "def on_epoch_end(): ...", "names no event"),
        (
            "--train.micro_batch_size 4",
            "def train_step(model, batch, optimizer): ...",
            "cannot be combined",
        ),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(options, code, message):
    with pytest.raises(tl.UserError, match=message):
        train("out/run", write_recipe(code), options)
    assert not Path("out").exists()


def test_a_mistake_exits_with_2_and_the_users_own_exception_keeps_its_traceback():
    statuses, output = train_forked("run", "--train.epoch 1", succeeds=False)
    assert (
        statuses == [2]
        and output == "error: Unknown setting 'train.epoch'. Did you mean 'epochs'?\n"
    )
    statuses, output = train_forked("run", fault="raise train 3")
    assert statuses == [1] and f'File "{TOY}"' in output and "the toy broke" in output
    assert summary("run")["status"] == "failed"


@pytest.mark.parametrize("key", ["optimizer.lr", "scheduler.warmup_factor", "data.noise"])
def test_a_mistake_that_is_found_later_names_the_line_unless_the_command_line_made_it(key):
    Path("a.yaml").write_text("{}:\n  {}: 0,1".format(*key.split(".")))
    with pytest.raises(tl.UserError, match=f"^a.yaml, line 2: {key} must be a number"):
        train("run", "--config a.yaml")
    with pytest.raises(tl.UserError, match=f"^{key} must be a number"):
        train("run", f"--config a.yaml --{key} x")


NO_LABELS = """
def compute_loss(model, batch):
    has_labels = model.training != {in_training}
    labels = batch["y"] if has_labels else torch.full_like(batch["y"], -100)
    return nn.functional.cross_entropy(model(batch["x"]), labels)
"""


@pytest.mark.parametrize("on_nonfinite", ["stop", "skip"])
def test_a_batch_with_no_labels_names_count_items(on_nonfinite):
    recipe = write_recipe(NO_LABELS.format(in_training=True))
    with pytest.raises(tl.RunError, match="(?s)the loss is nan.*count_items"):
        train("run", recipe, f"--train.on_nonfinite {on_nonfinite}")


def test_a_metric_that_is_nan_is_reported(capsys):
    train("run", write_recipe(NO_LABELS.format(in_training=False)), "--train.max_steps 1")
    assert "warning: val/loss (eval.metric) is NaN" in capsys.readouterr().out


def test_a_control_character_in_an_error_is_printed_as_text():
    recipe = write_recipe("def build_data(): raise tl.UserError('a\\x1b[2Jb')")
    assert train_forked("run", recipe, succeeds=False)[1] == "error: a\\x1b[2Jb\n"


@pytest.mark.parametrize(
    "text", ["Timed out waiting 10ms for recv", "Application timeout caused pair closure"]
)
def test_each_of_gloos_words_for_a_timeout_names_the_setting(text, capsys):
    with pytest.raises(SystemExit), tl.clean_exit():
        raise RuntimeError(text)
    assert "did not answer within train.timeout" in capsys.readouterr().err
