"""Each row of the `resume` table."""

import math
import os
import shutil
from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.support import (
    BASE,
    ROOT,
    assert_equal,
    assert_same_run,
    column,
    history,
    main,
    snapshot,
    summary,
    train,
    train_forked,
    weights,
    write_recipe,
)


def stopped(folder, *options):
    """A run that was killed at step 31, with checkpoints at 13 and 26."""
    assert train_forked(folder, *options, fault="SIGKILL train 31")[0] == [-9]


def numbered(*options):
    """With no output_dir. Returns the last step of each run."""
    main(*BASE, *options)
    return {folder.name: summary(folder)["step"] for folder in Path("runs").iterdir()}


def test_a_finished_run_says_so_and_is_left_alone():
    before = snapshot(train("run"))
    statuses, output = train_forked("run", "--log.every 1 --train.num_workers 1")
    assert statuses == [0] and "already finished" in output and "val/accuracy" in output
    shutil.rmtree("run/checkpoints")
    assert "already finished" in train_forked("run")[1]
    assert snapshot("run") == {
        name: v for name, v in before.items() if "checkpoints" not in name.parts
    }


def test_auto_refuses_other_settings_and_lists_them():
    stopped("run")
    before = snapshot("run")
    with pytest.raises(tl.UserError) as caught:
        train("run", "--optimizer.lr 0.5 --model.dropout 0 --log.every 1")
    for part in (
        "optimizer.lr: 0.001 -> 0.5",
        "model.dropout: not set -> 0",
        "--resume latest",
        "--resume never",
        "--output_dir",
    ):
        assert part in str(caught.value)
    assert "log.every:" not in str(caught.value) and snapshot("run") == before


def test_eval_every_matters_only_when_validation_steers_the_run():
    stopped("free")
    assert summary(train("free", "--eval.every 7"))["status"] == "finished"
    stopped("steered", "--eval.patience 9")
    with pytest.raises(tl.UserError, match=r"eval\.every"):
        train("steered", "--eval.patience 9 --eval.every 7")


def test_changed_data_are_refused_and_a_comment_is_not():
    stopped("run", write_recipe(""))
    with pytest.raises(tl.UserError, match="samples in train: 203 -> 99"):
        train("run", write_recipe("build_data.__defaults__ = (99, 37, 0.1)"))
    assert summary(train("run", write_recipe("# A comment.")))["step"] == 39


def test_latest_takes_another_lr_and_stretches_the_schedule(capsys):
    first = weights(train("run", "--scheduler.type cosine"))
    train(
        "run",
        (
            "--scheduler.type cosine --resume latest --train.epochs 6 "
            "--optimizer.lr 0.5 --optimizer.weight_decay 0.3"
        ),
    )
    shown = capsys.readouterr().out
    assert "train.epochs: 3 -> 6" in shown and "optimizer.lr: 0.001 -> 0.5" in shown
    assert column("run", "lr")[40] == pytest.approx(0.5 * (1 + math.cos(math.pi * 39 / 78)) / 2)
    assert '"weight_decay": 0.3' in Path("run/checkpoints/step-00000078/state.json").read_text()
    assert_equal(weights("run/replaced/1"), first)
    assert summary("run/replaced/1")["step"] == 39


def test_a_run_that_is_extended_equals_one_planned_longer():
    train("long", "--train.max_steps 30")
    train("extended", "--train.max_steps 17")
    assert_equal(
        weights(train("extended", "--train.max_steps 30 --resume latest")), weights("long")
    )


def test_latest_with_nothing_left_to_do_changes_nothing(capsys):
    before = snapshot(train("run"))
    assert snapshot(train("run", "--resume latest --optimizer.lr 0.5")) == before
    assert "make it longer" in capsys.readouterr().out


def test_latest_with_a_length_that_is_already_passed_still_ends_with_a_validation():
    train_forked("run", "--checkpoint.every 5", fault="SIGKILL train 33")
    train("run", "--resume latest --train.epochs 2")
    assert summary("run")["step"] == max(column("run", "val/loss")) == 30


def test_latest_with_no_checkpoint_starts_and_says_so(capsys):
    assert summary(train("run", "--resume latest"))["step"] == 39
    assert "no checkpoint in run" in capsys.readouterr().out


@pytest.mark.parametrize(
    "change",
    [
        "--optimizer.type SGD --optimizer.momentum 0.9",
        "--optimizer.paramwise_options.bias_lr_mult 2",
        "--train.ema_decay 0.999",
        "--eval.metric accuracy --eval.goal max",
        "--scheduler.type plateau",
        "--optimizer.amsgrad true",
    ],
)
def test_latest_goes_on_from_the_weights_whatever_has_changed(change):
    stopped("run")
    before = weights("run/checkpoints/step-00000026")
    train("run", "--resume latest --train.max_steps 27", change)
    assert summary("run")["step"] == 27
    torch.testing.assert_close(weights("run")["0.weight"], before["0.weight"], atol=3e-3, rtol=0)
    assert summary("run")["best"]["step"] == 27 or "eval.metric" not in change


@pytest.mark.parametrize("length", ["--train.epochs 3", "--train.max_steps 3ep"])
def test_latest_with_another_batch_size_finishes_the_same_epochs(length):
    stopped("run", length, "--scheduler.type linear")
    train("run", length, "--scheduler.type linear --resume latest --train.batch_size 29")
    assert list(column("run", "val/loss")) == [13, 26, 33]
    assert column("run", "lr")[33] == pytest.approx(1e-3 / 21)


def test_a_folder_is_a_start_and_the_same_command_then_continues_its_own():
    before = snapshot(train("source"))
    options = "--resume source/checkpoints/step-00000013"
    train_forked("fork", options, fault="SIGKILL train 20")
    assert "Resuming at step 26, from fork" in train_forked("fork", options)[1]
    assert_same_run("fork", "source")
    assert snapshot("source") == before


def test_a_rewind_moves_the_later_work_aside():
    first = snapshot(train("run"))
    options = "--resume run/checkpoints/step-00000013 --optimizer.lr 0.1 --checkpoint.keep 1"
    train_forked("run", options, fault="SIGKILL train 2")
    assert_equal(weights("run", "best"), weights("run/checkpoints/step-00000013"))
    assert max(column("run", "epoch")) == 13
    train_forked("run", options, fault="SIGKILL train 20")
    assert "Resuming at step 26" in train_forked("run", options)[1]
    aside = snapshot("run/replaced/1")
    for name in (
        "model.safetensors",
        "best.safetensors",
        "checkpoints/step-00000039/state.json",
        "summary.json",
        "metrics.jsonl",
    ):
        assert aside[Path(name)] == first[Path(name)]


def test_never_starts_anew_and_deletes_nothing():
    before = snapshot(train("run"))
    Path("run/notes.txt").write_text("mine")
    train("run", "--resume never --train.epochs 1")
    assert summary("run")["step"] == 13 and Path("run/notes.txt").exists()
    assert snapshot("run/replaced/1") == {k: v for k, v in before.items() if k.name != ".lock"}


def test_eval_takes_the_runs_settings_unless_others_are_given():
    def made_from(*options):
        found = main(*BASE, recipe, "--mode eval", *options)["made_from"]
        return found["seed"], found["data"]

    numbered(recipe := write_recipe(""), "--seed 3 --data.noise 0.5 --train.epochs 1")
    assert made_from() == (3, {"noise": 0.5})
    assert made_from("--seed 1 --data.val_size 5") == (1, {"noise": 0.5, "val_size": 5})
    Path("other.yaml").write_text("data: {val_size: 5}")
    assert made_from("--config other.yaml --output_dir runs/mine") == (3, {"val_size": 5})


def test_null_infinity_and_an_absent_key_are_three_settings():
    recipe = write_recipe("_loss = compute_loss\ndef compute_loss(m, b, cap=1): return _loss(m, b)")
    caps = ["", "--loss.cap null", "--loss.cap .inf", "--loss.cap -.inf"]
    for cap in caps:
        numbered(recipe, "--train.max_steps 1", cap)
    scored = [main(*BASE, recipe, "--train.max_steps 1 --mode eval", cap)["file"] for cap in caps]
    assert [Path(file).parent.name for file in scored] == ["mine", "mine-2", "mine-3", "mine-4"]


def test_a_resume_keeps_as_many_checkpoints_as_the_run_did_unless_it_is_told_otherwise():
    def kept(epochs, options=""):
        train("run", f"--config a.yaml --resume latest --train.max_steps {epochs}", options)
        return len(os.listdir("run/checkpoints"))

    Path("a.yaml").write_text("checkpoint: {every: 1, keep: 5}")
    assert kept(6) == 5
    Path("a.yaml").write_text("checkpoint: {every: 1}")
    assert kept(7) == 5
    Path("a.yaml").write_text("checkpoint: {every: 1, keep: 2}")
    assert [kept(8), kept(9, "--checkpoint.keep null"), kept(10), kept(11)] == [2, 3, 4, 5]
    assert kept(12, "--checkpoint.keep 1") == 1


def test_a_damaged_checkpoint_is_set_aside_and_the_run_comes_out_the_same(capsys):
    stopped("run")
    os.truncate("run/checkpoints/step-00000026/optimizer.safetensors", 100)
    assert_same_run(train("run"), train("whole"))
    assert (
        "step-00000026 is damaged: optimizer.safetensors has 100 bytes" in capsys.readouterr().out
    )
    assert (
        Path("run/replaced/1/checkpoints/step-00000026/optimizer.safetensors").stat().st_size == 100
    )


def test_with_no_whole_checkpoint_it_never_starts_over():
    stopped("run")
    for file in Path("run/checkpoints").glob("*/model.safetensors"):
        file.unlink()
    before = snapshot("run")
    for _ in range(2):
        with pytest.raises(tl.RunError, match="No checkpoint in run is intact"):
            train("run")
    assert snapshot("run") == before


def test_init_from_takes_weights_only_and_reports_a_new_head(capsys):
    train("source")
    train("run", "--init_from source --model.extra 2 --checkpoint.at_start --checkpoint.keep null")
    assert "mis-shaped: 4.bias, 4.weight" in capsys.readouterr().out
    assert_equal(
        weights("run/checkpoints/step-00000000")["0.weight"], weights("source")["0.weight"]
    )
    assert history("run")[0]["step"] == 5


def test_a_lr_set_by_a_hook_survives_a_kill():
    recipe = write_recipe(
        "def on_step_after(optimizer, progress):\n"
        "    if progress.step == 7: tl.set_lr(optimizer, 0.05)"
    )
    stopped("run", recipe)
    rates = column(train("run", recipe), "lr")
    assert (rates[5], rates[10], rates[39]) == pytest.approx((1e-3, 0.05, 0.05))


def test_a_version_1_run_still_opens_and_goes_on():
    """tests/fixtures/v1 was stopped by SIGTERM at step 17. Never make it again."""
    shutil.copytree(ROOT / "tests/fixtures/v1", "run")
    recipe = write_recipe("")
    train("run", recipe, "--model.width 4 --train.ema_decay 0.9 --scheduler.type cosine")
    assert "Resuming at step 17" in Path("run/train.log").read_text()
    torch.testing.assert_close(
        weights("run"), weights(ROOT / "tests/fixtures", "v1-final"), atol=1e-4, rtol=1e-4
    )
    assert list(column("run", "val/loss")) == [13, 26, 39]


def test_a_version_2_run_goes_on_with_its_frozen_layer_its_average_and_what_hooks_had_set():
    """tests/fixtures/v2 was stopped by SIGTERM at step 6, after its thaw. Never make it again."""
    shutil.copytree(ROOT / "tests/fixtures/v2", "run")
    shutil.copy(ROOT / "tests/fixtures/v2-recipe.py", "thawing.py")
    assert_equal(dict(tl.load_run("run").state_dict()), weights("run", "best"))
    main("--config run/config.yaml")
    assert "Resuming at step 6" in Path("run/train.log").read_text()
    expected = weights(ROOT / "tests/fixtures", "v2-final") | {"2.weight": torch.eye(512)}
    ours = weights("run")
    # A bias before a BatchNorm has only rounding errors for gradients, which differ by the CPU,
    # and the running mean takes a part of it. Without the hook's shift, that mean is off by 0.3.
    del ours["0.0.bias"], expected["0.0.bias"]
    mean = "0.1.running_mean"
    torch.testing.assert_close(ours.pop(mean), expected.pop(mean), atol=0.1, rtol=0)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_a_second_rewind_with_other_settings_starts_from_the_named_checkpoint_again():
    whole = train("whole")
    train(
        train("run"),
        "--resume run/checkpoints/step-00000013 --optimizer.lr 0.5 --checkpoint.keep 9",
    )
    assert_same_run(train("run", "--resume run/checkpoints/step-00000013"), whole)


def test_a_run_that_was_cut_short_can_be_taken_to_its_first_length():
    stopped("run")
    for options in ("--resume latest --train.epochs 2", "--train.epochs 2"):
        assert summary(train("run", options))["step"] == 26
    assert_same_run(train("run", "--resume latest"), train("whole"))


def test_an_early_stop_holds_until_the_patience_is_raised():
    options = "--eval.goal max --resume latest --eval.patience"
    assert summary(train("run", options, "1"))["step"] == 26
    assert summary(train("run", options, "1 --train.epochs 8"))["step"] == 26
    assert summary(train("run", options, "3 --train.epochs 8"))["step"] == 52


def test_what_an_epoch_hook_has_frozen_stays_frozen():
    code = "def on_epoch_before(model, progress):\n"
    code += "    if progress.epoch == 1: model[1].eval(), model[0].requires_grad_(False)"
    train_forked("run", recipe := write_recipe(code), fault="SIGTERM train 17")
    assert_same_run(train("run", recipe), train("whole", recipe))


def test_a_run_keeps_its_name_and_its_recipe_through_its_own_config_yaml():
    Path("study").mkdir()
    write_recipe("", "study/task.py")
    Path("study/first.yaml").write_text("recipe: task.py\ntrain: {epochs: 1}")
    main("--config study/first.yaml")
    main("--config runs/first/config.yaml --resume latest --train.epochs 2")
    main("--config study/first.yaml --resume latest --train.epochs 3")
    assert os.listdir("runs") == ["first"] and summary("runs/first")["step"] == 6


def test_never_does_not_move_the_weights_that_it_starts_from():
    with pytest.raises(tl.UserError, match="would move init_from"):
        train(train("run"), "--resume never --init_from run/best.safetensors")
