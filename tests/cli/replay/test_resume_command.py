"""The printed command gives what a run with that `train.skip_steps` from the start gives."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import trainlib as tl
from tests.cli.replay.replaying import SHORT, failed_run, replay
from tests.support import assert_same_run, main, snapshot, train, train_forked, write_recipe

pytestmark = pytest.mark.slow

BAD_STEPS = """
def on_forward_before(batch, progress):
    if progress.step + 1 in {}:
        batch["x"][0] = float("nan")
"""


def run_here(command):
    """Only one test gives the command to a shell, since a new interpreter takes seconds."""
    _python, _script, *arguments = shlex.split(command)
    main(*map(Path, arguments))


def test_a_failed_run_goes_on_in_its_own_folder_past_one_bad_step_after_another():
    recipe = write_recipe(BAD_STEPS.format((2, 8)))
    train("whole", recipe, SHORT, "--train.skip_steps [2,8]")
    failed_run(recipe, SHORT)
    with pytest.raises(tl.RunError, match="Step 8"):
        run_here(replay()["command"])
    run_here(replay()["command"])
    assert_same_run("run", "whole")
    report = replay("--step 8")
    assert "train.skip_steps" in report["notes"][0] and report["logged_figures"]["exact"]


def test_a_finished_run_is_forked_also_once_it_has_pruned():
    train("whole", SHORT, "--train.skip_steps 5 --scheduler.type cosine")
    before = snapshot(train("run", SHORT, "--scheduler.type cosine"))
    command = replay("--step 5")["command"]
    shutil.rmtree("run/checkpoints/step-00000003")
    run_here(command)
    assert_same_run("run-skip-5", "whole")
    assert snapshot("run").items() < before.items()


def test_a_failed_run_that_is_read_only_is_forked(monkeypatch):
    failed_run(write_recipe(BAD_STEPS.format([5])), SHORT)
    access = os.access  # Root may write anywhere, whatever the folder's mode.
    monkeypatch.setattr(os, "access", lambda p, *a, **k: p != Path("run") and access(p, *a, **k))
    command = replay()["command"]
    assert "--output_dir run-skip-5 --resume found/start/checkpoints/step-00000003" in command


def test_a_run_of_two_processes_goes_on_with_two_from_any_directory(tmp_path, monkeypatch):
    Path("my project").mkdir()
    monkeypatch.chdir("my project")
    options = write_recipe(BAD_STEPS.format([5])), SHORT, "--train.epochs 2"
    train_forked("whole", *options, "--train.skip_steps 5", processes=2)
    output = train_forked("run", *options, processes=2, succeeds=False)[1]
    monkeypatch.chdir(tmp_path)
    report = replay(re.search("trainlib replay run (.*)", output)[1], run="my project/run")
    assert [sample["row"] for sample in report["samples"] if "fault" in sample] == [0, 8]
    done = subprocess.run(report["command"], shell=True, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    assert_same_run("my project/run", "my project/whole")


@pytest.mark.parametrize("name", ["null", "~x", "--x"])
def test_the_command_names_a_folder_whose_name_reads_as_something_else(name):
    recipe = write_recipe(BAD_STEPS.format([5]))
    train("whole", recipe, SHORT, "--train.skip_steps 5")
    failed_run(recipe, SHORT)
    folder = Path("run").rename(Path.cwd() / name)
    run_here(replay(run=folder)["command"])
    assert_same_run(folder, "whole")


@pytest.mark.parametrize("step", [2, 5])
def test_the_command_continues_a_run_whose_project_is_gone(step, tmp_path, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    recipe = write_recipe(BAD_STEPS.format([step]))
    train(tmp_path / "whole", recipe, SHORT, f"--train.skip_steps {step}")
    failed_run(recipe, SHORT)
    monkeypatch.chdir(tmp_path)
    Path("project/run").rename("run")
    shutil.rmtree("project")
    run_here(replay()["command"])
    assert_same_run("run", "whole")


def test_the_command_continues_a_killed_run_beside_it_also_when_it_is_repeated():
    train("whole", SHORT, "--train.skip_steps 5")
    train_forked("run", SHORT, fault="SIGKILL train 8")
    before = snapshot("run")
    command = replay("--step 5")["command"]
    for _ in range(2):
        run_here(command)
        assert_same_run("run-skip-5", "whole")
    assert snapshot("run") == before
