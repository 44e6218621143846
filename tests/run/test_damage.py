"""The checkpoints are the truth: any other file may be missing or damaged."""

import errno
import fcntl
import gc
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from filelock import SoftFileLock

import trainlib as tl
from tests.run.test_kills import assert_each_step_once_on_the_board
from tests.support import (
    BASE,
    ROOT,
    assert_same_run,
    fork,
    history,
    main,
    run_script,
    summary,
    train,
    train_forked,
    write_recipe,
)
from trainlib.checkpoint import store

RESULTS = """
from PIL import Image
def analyze(model, data, folder):
    Image.new("RGB", (4, 3)).save(folder / "map.png")
def export(model, folder):
    torch.save(model.state_dict(), folder / "weights.pt")
"""


def zero_the_end(file):
    content = Path(file).read_bytes()
    Path(file).write_bytes(content[:-200] + bytes(min(200, len(content))))


DAMAGE = {
    "removed": Path.unlink,
    "emptied": lambda file: file.write_bytes(b""),
    "cut": lambda file: os.truncate(file, file.stat().st_size // 2),
    "zeroed": zero_the_end,
}


def scored(folder, *options):
    return main("--mode eval --output_dir", folder, *options)["metrics"]


@pytest.mark.slow
@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("fault", ["SIGKILL train 31", "- - 0"], ids=["killed", "finished"])
def test_the_same_command_outlasts_damage_to_every_side_file(how, fault):
    options = [write_recipe(RESULTS), "--analyze.every 1ep --train.ema_decay 0.5"]
    train_forked("runs/mine", *options, fault=fault)
    for file in Path("runs/mine").rglob("*"):
        if file.is_file() and not {"checkpoints", "metrics.jsonl"} & set(file.parts):
            DAMAGE[how](file)
    main(*BASE, *options)
    assert os.listdir("runs") == ["mine"]
    assert f"Resuming at step {26 if 'KILL' in fault else 39}" in Path(
        "runs/mine/train.log"
    ).read_text(errors="replace")
    assert_same_run("runs/mine", train("whole", *options))
    assert Path("runs/mine/export/weights.pt").stat().st_size > 1000
    assert scored("runs/mine") == summary("whole")["best"]["metrics"]


@pytest.mark.parametrize("name", ["model.safetensors", "best.safetensors", "export", "config.yaml"])
def test_a_finished_run_gets_back_what_it_has_lost(name, capsys):
    train("run", recipe := write_recipe(RESULTS))
    Path("run", name).rename("lost")
    train("run", recipe)
    assert f"{name} is missing" in capsys.readouterr().out and Path("run", name).exists()
    assert_same_run("run", train("whole", recipe))


@pytest.mark.parametrize("junk", [b"\n", b"\0" * 40, b"\r\n[1]\n{}\n", b'{"step": 7, "lr\n\xff\n'])
def test_junk_among_the_rows_costs_none_of_them(junk):
    train_forked("run", fault="SIGKILL train 31")
    file = Path("run/metrics.jsonl")
    file.write_bytes(junk + file.read_bytes().replace(b"\n", b"\n" + junk, 3) + junk)
    assert_same_run(train("run"), train("whole"))
    assert all(json.loads(line) for line in file.read_bytes().splitlines())


def test_lost_rows_are_counted_and_no_row_comes_twice(capsys):
    train_forked("run", "--checkpoint.every 5", fault="SIGKILL train 28")
    file = Path("run/metrics.jsonl")
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[2:]))
    shutil.rmtree("run/tensorboard")
    assert history(train("run")) == history(train("whole"))[2:]
    assert "has lost 2 of its rows" in capsys.readouterr().out
    assert_each_step_once_on_the_board("run")


def test_a_fork_that_has_lost_its_summary_continues_its_own_work():
    options = "--resume source/checkpoints/step-00000013"
    train("source")
    train_forked("fork", options, fault="SIGKILL train 20")
    Path("fork/summary.json").unlink()
    assert "Resuming at step 26, from fork" in train_forked("fork", options)[1]


@pytest.mark.parametrize(("choice", "name"), [("best", "best"), ("last", "model")])
def test_damaged_weights_are_named_and_the_checkpoints_copy_is_scored(choice, name, capsys):
    train("run", "--eval.goal max --train.ema_decay 0.5")
    file = Path(f"run/{name}.safetensors")
    content, right = file.read_bytes(), scored("run", "--eval.weights", choice)
    for damage in DAMAGE.values():
        file.write_bytes(content), damage(file), capsys.readouterr()
        assert scored("run", "--eval.weights", choice) == right
        assert f"warning: In run, {file.name}" in capsys.readouterr().out
        assert not (file.exists() and file.read_bytes() == content)


def test_damaged_best_weights_of_an_unfinished_run_give_way_to_its_checkpoints(capsys):
    train_forked("run", "--eval.goal max", fault="SIGKILL train 31")
    zero_the_end("run/best.safetensors")
    assert scored("run") == summary("run")["best"]["metrics"]
    assert "best.safetensors fails its checksum" in capsys.readouterr().out


def test_damaged_weights_that_no_checkpoint_has_are_not_scored():
    shutil.rmtree(train("run") / "checkpoints")
    zero_the_end("run/best.safetensors")
    shutil.copy("run/best.safetensors", "alone.safetensors")
    for options in ("", "--eval.weights run/best.safetensors", "--eval.weights alone.safetensors"):
        with pytest.raises(tl.RunError, match="safetensors fails its checksum"):
            scored("run", options)
    with pytest.raises(tl.UserError, match="alone.safetensors fails its checksum"):
        train("tuned", "--init_from alone.safetensors")


def test_eval_does_not_fall_back_on_the_default_config():
    (train("run") / "config.yaml").unlink()
    with pytest.raises(tl.UserError, match="run has lost its config.yaml"):
        scored("run")


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_no_file_of_a_checkpoint_stays_mapped_after_a_resume():
    train_forked("run", fault="SIGKILL train 31")
    code = "def on_run_before():\n    assert os.getcwd() not in open('/proc/self/maps').read()"
    gc.disable()
    try:
        assert summary(train("run", write_recipe(code), "--resume latest"))["step"] == 39
    finally:
        gc.enable()


def test_a_checkpoint_that_cannot_be_removed_gets_a_warning(monkeypatch, capsys):
    def busy(path, **_):
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", busy)
        train("nfs", "--checkpoint.keep 1")
    assert capsys.readouterr().out.count("Cannot remove nfs/checkpoints/.step-00000013") == 1
    assert summary("nfs")["status"] == "finished"
    assert list(store.by_step(Path("nfs/checkpoints"))) == [39]


def train_without_locks(code, *arguments):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    fcntl.flock = refuse
    run_script(ROOT / "train.py", *BASE, *arguments)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_locks_a_second_run_is_refused_and_a_killed_run_goes_on(code):
    assert fork(train_without_locks, code, TOY_FAULT="SIGKILL train 20")[0] == [-9]
    statuses, output, _ = fork(train_without_locks, code)
    assert statuses == [0] and "Resuming at step 13" in output
    with SoftFileLock("runs/toy/.writer"):
        statuses, output, _ = fork(train_without_locks, code, "--output_dir", "runs/toy")
    assert statuses == [2] and "Another run is writing" in output and ".writer" in output


@pytest.mark.parametrize(
    "harm",
    [
        "os.remove('run/best.safetensors')",
        "open('run/best.safetensors', 'r+b').write(bytes(20))",
        "time.sleep(0.2), __import__('shutil').rmtree('run/tensorboard')",
    ],
)
def test_damage_during_the_training_leaves_its_results_whole(harm):
    code = f"def on_step_after(progress):\n    if progress.step == 18: {harm}"
    train("run", write_recipe(code), "--eval.goal max")
    assert_same_run("run", train("whole", "--eval.goal max"))


@pytest.mark.parametrize("how", ["emptied", "cut", "zeroed"])
def test_a_damaged_config_is_not_scored_by_and_is_restored(how):
    content = (file := train("run") / "config.yaml").read_bytes()
    DAMAGE[how](file)
    with pytest.raises(tl.UserError, match="has lost its config"):
        scored("run")
    assert (train("run") / "config.yaml").read_bytes() == content


def test_the_best_weights_of_an_unfinished_released_run_are_verified_by_its_checkpoint(capsys):
    shutil.copytree(ROOT / "tests/fixtures/v1", "run")
    options = [recipe := write_recipe(""), "--model.width 4"]
    right = scored("run", *options)
    assert "differs" not in capsys.readouterr().out
    zero_the_end("run/best.safetensors")
    assert scored("run", recipe, "--model.width 4") == right
    assert "differs from its checkpoint's copy" in capsys.readouterr().out


def test_a_row_keeps_whatever_a_script_has_logged():
    logger = tl.Logger(".")
    logger.log({"step": 1, "scale": torch.ones(1), "n": 2})
    logger.close(), tl.Logger(".").close()
    assert tl.read_history(".") == [{"step": 1, "scale": [1.0], "n": 2}]
