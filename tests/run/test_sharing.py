"""What does not change is stored once."""

import json
import os
import runpy
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.run.test_damage import zero_the_end
from tests.support import (
    ROOT,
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


def inodes(folder, name="_frozen"):
    files = sorted(Path(folder).glob(f"checkpoints/*/{name}.safetensors"))
    return [file.stat().st_ino for file in files]


def flip_a_bit(file):
    """As a failing disk does it: in place, and with the file's time left as it is."""
    content, facts = bytearray(Path(file).read_bytes()), Path(file).stat()
    content[-9] ^= 1
    Path(file).write_bytes(content)
    os.utime(file, ns=(facts.st_atime_ns, facts.st_mtime_ns))


def test_a_frozen_base_is_stored_twice_and_neighbours_never_share_it():
    recipe, options = write_recipe(WIDE), "--train.ema_decay 0.5"
    train_forked("run", recipe, TWELVE, options, fault="SIGKILL train 7")
    train("run", recipe, TWELVE, options)
    size = Path("run/model.safetensors").stat().st_size
    assert len(os.listdir("run/checkpoints")) == 12
    assert space("run") - space("run/replaced") <= 4.3 * size
    assert all(one != other for one, other in pairwise(inodes("run")))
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


def test_tied_weights_are_stored_once_and_unchanged_best_weights_twice():
    options = "--model.frozen false --model.tied true --optimizer.type SGD --eval.every 12"
    train("run", write_recipe(WIDE), TWELVE, options, "--eval.at_start --eval.goal max")
    assert summary("run")["best"]["step"] == 0
    assert space("run/checkpoints") < (12 + 2) * MATRIX * 1.05
    assert all(one != other for one, other in pairwise(inodes("run", "best")))
    assert_equal(weights("run")["0.4.weight"], weights("run")["0.2.weight"])


def test_a_flipped_bit_costs_one_checkpoint_after_a_thaw_and_without_init_from():
    code = "def on_step_after(model, progress):\n"
    code += "    if progress.step == 3: model[0][0].requires_grad_(True)"
    train("base", recipe := write_recipe(WIDE + code), "--seed 5 --train.max_steps 1")
    options = [recipe, TWELVE, "--init_from base --checkpoint.keep 2"]
    train("whole", *options)
    train_forked("run", *options, fault="SIGTERM train 7")
    shutil.rmtree("base")
    flip_a_bit(last_checkpoint("run") / "_frozen.safetensors")
    assert_same_run(train("run", *options), "whole")
    assert "Resuming at step 6" in Path("run/train.log").read_text()
    for checkpoint in Path("run/checkpoints").iterdir():
        store.verify(checkpoint)


def test_a_format_2_run_whose_checkpoints_link_one_file_gets_a_second_at_its_next_save():
    shutil.copytree(ROOT / "tests/fixtures/v2", "run")
    shutil.copy(ROOT / "tests/fixtures/v2-recipe.py", "thawing.py")
    older, newer = sorted(Path("run").glob("checkpoints/*/_frozen.safetensors"))
    newer.unlink(), newer.hardlink_to(older)
    main("--config run/config.yaml --recipe thawing.py --checkpoint.every 1 --checkpoint.keep null")
    assert summary("run")["status"] == "finished" and len(inodes("run")) > 4
    assert all(one != other for one, other in pairwise(inodes("run")[1:]))


def test_an_only_checkpoint_hands_its_file_on_until_that_is_damaged():
    code = "def on_step_after(progress):\n    if progress.step == 4:\n"
    code += "        file = 'run/checkpoints/step-00000003/_frozen.safetensors'\n"
    code += "        assert os.path.samefile(file, 'first')\n"
    code += "        from tests.run.test_sharing import flip_a_bit; flip_a_bit(file)\n"
    code += "    if progress.step == 2:\n"
    code += "        os.link('run/checkpoints/step-00000001/_frozen.safetensors', 'first')"
    options = "--train.max_steps 4 --checkpoint.every 1 --checkpoint.keep 1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainlib.checkpoint.writer.SMALL", 2**60)  # Each save waits for the disk.
        store.verify(last_checkpoint(train("run", write_recipe(WIDE + code), options)))


def test_what_was_trained_and_then_frozen_has_two_copies():
    code = "def on_step_after(model, progress):\n"
    code += "    if progress.step == 1: model[0].requires_grad_(False)"
    options = [write_recipe(WIDE + code), TWELVE, "--model.frozen false --eval.every 12"]
    train_forked("run", *options, fault="SIGTERM train 9")
    assert len(set(inodes("run"))) == 2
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
    code += "        open('run/checkpoints/step-00000002/_frozen.safetensors', 'r+b').write(b'0')"
    store.verify(last_checkpoint(train("run", write_recipe(WIDE + code), TWELVE)))


def test_without_hard_links_each_checkpoint_gets_a_copy(monkeypatch):
    def refuse(*_, **__):
        raise OSError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    train("run", write_recipe(WIDE), "--train.max_steps 3 --checkpoint.every 1")
    main("--mode eval --output_dir run --eval.weights run/checkpoints/step-00000003")
    assert json.loads(Path("run/eval-val.json").read_text())["metrics"] == summary("run")["metrics"]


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
    assert len(set(inodes("run"))) == 2
    assert weights(last_checkpoint("run"))["means"][0] == 4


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
