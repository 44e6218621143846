"""What does not change is stored once."""

import json
import os
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.run.test_damage import DAMAGE, zero_the_end
from tests.support import (
    assert_equal,
    assert_same_run,
    main,
    summary,
    train,
    train_forked,
    weights,
    write_recipe,
)
from trainlib.checkpoint import store
from trainlib.checkpoint.sharing import signature

pytestmark = pytest.mark.slow

WIDE = """
def build_model(frozen=True, tied=False):
    base = nn.Sequential(nn.Linear(6, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh())
    if tied:
        base.extend([nn.Linear(1024, 1024), nn.Tanh()])
        base[4].weight = base[2].weight
    return nn.Sequential(base.requires_grad_(not frozen), nn.Linear(1024, 3))
"""
TWELVE = "--train.max_steps 12 --checkpoint.every 1 --checkpoint.keep null --eval.every 2"
MATRIX = 4 * 1024 * 1024


def space(folder):
    files = {file.stat().st_ino: file for file in Path(folder).rglob("*") if file.is_file()}
    return sum(file.stat().st_size for file in files.values())


def last_checkpoint(folder):
    return list(store.by_step(Path(folder, "checkpoints")).values())[-1]


@pytest.mark.parametrize("options", ["", "--train.ema_decay 0.5", "--init_from base"])
def test_a_frozen_base_costs_its_size_once_also_across_a_resume(options):
    train("base", recipe := write_recipe(WIDE), "--seed 5 --train.max_steps 1")
    train_forked("run", recipe, TWELVE, options, fault="SIGKILL train 7")
    train("run", recipe, TWELVE, options)
    size = Path("run/model.safetensors").stat().st_size
    assert len(os.listdir("run/checkpoints")) == 12
    assert space("run") - space("run/replaced") <= 3.3 * size
    assert_same_run("run", train("whole", recipe, TWELVE, options))


def test_a_copied_checkpoint_loads_without_its_run():
    train("run", recipe := write_recipe(WIDE), TWELVE, "--train.ema_decay 0.5 --model.tied true")
    shutil.copytree("run/checkpoints/step-00000012", "copy")
    expected = {"ema": weights("run"), "best": weights("run", "best")}
    shutil.rmtree("run")
    build_model = runpy.run_path("mine.py")["build_model"]

    for name, state in expected.items():
        tl.load_weights(model := build_model(tied=True), f"copy/{name}.safetensors")
        assert_equal(dict(model.state_dict()), state)
    options = "--train.ema_decay 0.5 --model.tied true --train.max_steps 13 --resume copy"
    assert summary(train("on", recipe, options))["step"] == 13


def test_tied_and_unchanged_best_weights_cost_their_size_once():
    options = "--model.frozen false --model.tied true --optimizer.type SGD --eval.every 12"
    train("run", write_recipe(WIDE), TWELVE, options, "--eval.at_start --eval.goal max")
    assert summary("run")["best"]["step"] == 0
    assert space("run/checkpoints") < (12 + 1) * MATRIX * 1.05
    assert_equal(weights("run")["0.4.weight"], weights("run")["0.2.weight"])


@pytest.mark.parametrize("how", DAMAGE)
def test_damage_to_the_frozen_file_is_mended_from_the_best_weights(how, capsys):
    train_forked("run", recipe := write_recipe(WIDE), TWELVE, fault="SIGKILL train 7")
    DAMAGE[how](last_checkpoint("run") / "_frozen.safetensors")
    assert_same_run(train("run", recipe, TWELVE), train("whole", recipe, TWELVE))
    assert "It is restored from best.safetensors" in capsys.readouterr().out
    for checkpoint in Path("run/checkpoints").iterdir():
        store.verify(checkpoint)


def test_without_best_weights_it_is_mended_from_the_recipe_and_init_from(capsys):
    train("base", recipe := write_recipe(WIDE), "--seed 5 --train.max_steps 1")
    options = [recipe, TWELVE, "--init_from base --eval.every 12"]
    train_forked("run", *options, fault="SIGKILL train 7")
    zero_the_end(last_checkpoint("run") / "_frozen.safetensors")
    assert_same_run(train("run", *options), train("whole", *options))
    assert "restored from the model as it is built" in capsys.readouterr().out


def test_shared_best_weights_are_mended_also_once_there_are_better_ones():
    options = [write_recipe(WIDE), TWELVE, "--model.frozen false --optimizer.lr 1e-5"]
    options.append("--checkpoint.every 3 --eval.every 7 --eval.at_start")
    train_forked("run", *options, fault="SIGTERM train 6")
    train_forked("run", *options, "--train.threads 1", fault="SIGKILL train 3")
    zero_the_end(last_checkpoint("run") / "best.safetensors")
    assert_same_run(train("run", *options), train("whole", *options))


def test_what_was_trained_and_then_frozen_has_two_copies():
    code = "def on_step_after(model, progress):\n"
    code += "    if progress.step == 1: model[0].requires_grad_(False)"
    options = [write_recipe(WIDE + code), TWELVE, "--model.frozen false --eval.every 12"]
    train_forked("run", *options, fault="SIGTERM train 9")
    copies = {file.stat().st_ino for file in Path("run").rglob("_frozen.safetensors")}
    assert len(copies) == 2
    zero_the_end(last_checkpoint("run") / "_frozen.safetensors")
    assert_same_run(train("run", *options), train("whole", *options))


@pytest.mark.parametrize("processes", [1, 2])
def test_a_frozen_weight_that_is_written_through_data_or_thawed_is_saved_anew(processes):
    code = "def on_step_after(model, progress):\n"
    code += "    if progress.step == 4: model[0][2].weight.data[500, 7] += 1\n"
    code += "    if progress.step == 8: model[0].requires_grad_(True)"
    options = [write_recipe(WIDE + code), TWELVE]
    for fault in ("SIGTERM train 4", "SIGTERM train 5", "- - 0"):
        train_forked("run", *options, fault=fault, processes=processes)
    train_forked("whole", *options, processes=processes)
    assert_same_run("run", "whole")


def test_a_file_that_is_damaged_during_the_run_is_not_handed_on():
    code = "def on_step_after(progress):\n    if progress.step == 12:\n"
    code += "        open('run/checkpoints/step-00000001/_frozen.safetensors', 'r+b').write(b'0')"
    store.verify(last_checkpoint(train("run", write_recipe(WIDE + code), TWELVE)))


def test_without_hard_links_each_checkpoint_gets_a_copy(monkeypatch):
    def refuse(*_, **__):
        raise OSError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    train("run", write_recipe(WIDE), "--train.max_steps 2 --checkpoint.every 1")
    main("--mode eval --output_dir run --eval.weights run/checkpoints/step-00000002")
    assert json.loads(Path("run/eval-val.json").read_text())["metrics"] == summary("run")["metrics"]


def test_a_checkpoint_that_refers_to_nothing_stays_in_format_version_1():
    def version(folder):
        return json.loads((last_checkpoint(folder) / "manifest.json").read_text())["format_version"]

    assert version(train("frozen", write_recipe(WIDE), "--train.max_steps 1")) == 2
    assert (
        version(train("all", write_recipe(WIDE), "--train.max_steps 1 --model.frozen false")) == 1
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_signature_follows_every_kind_of_change(dtype):
    x = torch.randn(1021, 64).to(dtype)
    one = x.clone()
    one[-1, -1] += 1
    others = [
        -x,
        2 * x,
        x.flip(0),
        x.flip(1),
        x.roll(1),
        x.T,
        x.T.reshape(x.shape),
        x.view(-1),
        one,
    ]
    assert len({signature(each) for each in [x, *others]}) == 1 + len(others)
    assert signature(x.T.contiguous().T) == signature(x)
    assert signature(x.view(-1)[1:]) == signature(x.view(-1)[1:].clone())


@pytest.mark.parametrize("first", [0, 1], ids=["changed before the first save", "changed later"])
def test_a_buffer_that_changes_now_and_then_does_not_cost_the_base_again(first):
    code = "_build = build_model\ndef build_model():\n    model = _build()\n"
    code += "    model.register_buffer('means', torch.zeros(2000))\n    return model\n"
    code += "def on_step_before(model, progress):\n"
    code += f"    if progress.step % 3 == {first}: model.means += 1"
    train("run", write_recipe(WIDE + code), TWELVE)
    assert len({file.stat().st_ino for file in Path("run").rglob("_frozen.safetensors")}) == 1
    assert weights(last_checkpoint("run"))["means"][0] == 4


@pytest.mark.parametrize("named", ["run", "run/checkpoints/step-00000006"])
def test_a_checkpoint_that_resume_names_is_mended_too(named):
    train_forked("run", recipe := write_recipe(WIDE), TWELVE, fault="SIGKILL train 7")
    zero_the_end(last_checkpoint("run") / "_frozen.safetensors")
    assert_same_run(train("on", recipe, TWELVE, "--resume", named), train("whole", recipe, TWELVE))


def test_a_checkpoints_model_file_loads_whole_or_not_at_all():
    checkpoint = last_checkpoint(train("run", write_recipe(WIDE), "--train.max_steps 1"))
    build_model = runpy.run_path("mine.py")["build_model"]

    (checkpoint / "optimizer.safetensors").unlink()
    tl.load_weights(model := build_model(), checkpoint / "model.safetensors")
    assert_equal(dict(model.state_dict()), weights("run"))
    (checkpoint / "_frozen.safetensors").unlink()
    for file in (
        checkpoint / "model.safetensors",
        shutil.copy(checkpoint / "model.safetensors", "."),
    ):
        with pytest.raises(tl.UserError, match="has only some of its tensors"):
            tl.load_weights(model, file, strict=False)
