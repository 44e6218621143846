"""The printed command gives what a run with that `train.skip_steps` from the start gives."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.cli.replay.replaying import failed_run, paste, replay
from tests.support import assert_same_run, snapshot, train, train_forked, write_recipe

pytestmark = pytest.mark.slow

BAD_STEPS = """
def on_forward_before(batch, progress):
    if progress.step + 1 in {}:
        batch["x"][0] = float("nan")
"""


def test_a_failed_run_goes_on_in_its_own_folder_past_one_bad_step_after_another():
    recipe = write_recipe(BAD_STEPS.format((4, 30)))
    train("whole", recipe, "--train.skip_steps [4,30]")
    failed_run(recipe)
    paste(f"! {replay()['command']}")
    paste(replay()["command"])
    assert_same_run("run", "whole")
    report = replay("--step 30")
    assert "leaves this step out" in report["notes"][0] and report["logged_figures"]["exact"]


def test_a_finished_run_is_forked_from_any_directory_also_once_it_has_pruned(tmp_path, monkeypatch):
    Path("my project").mkdir()
    monkeypatch.chdir("my project")
    recipe = write_recipe("")
    train("whole", recipe, "--train.skip_steps 19 --scheduler.type cosine")
    train("run", recipe, "--scheduler.type cosine")
    monkeypatch.chdir(tmp_path)
    before, command = (
        snapshot("my project/run"),
        replay("--step 19", run="my project/run")["command"],
    )
    shutil.rmtree("my project/run/checkpoints/step-00000013")
    paste(command)
    assert_same_run("my project/run-skip-19", "my project/whole")
    assert snapshot("my project/run").items() < before.items()


def test_a_failed_run_that_is_read_only_is_forked(monkeypatch):
    failed_run(write_recipe(BAD_STEPS.format([17])))
    access = os.access  # Root may write anywhere, whatever the folder's mode.
    monkeypatch.setattr(os, "access", lambda p, *a, **k: p != Path("run") and access(p, *a, **k))
    command = replay()["command"]
    assert "--output_dir run-skip-17 --resume found/start/checkpoints/step-00000013" in command


def test_a_run_of_two_processes_goes_on_with_two():
    recipe = write_recipe(BAD_STEPS.format([17]))
    train_forked("whole", recipe, "--train.skip_steps 17", processes=2)
    output = train_forked("run", recipe, processes=2, succeeds=False)[1]
    report = replay(re.search("trainlib replay run (.*)", output)[1])
    assert [sample["row"] for sample in report["samples"] if "fault" in sample] == [0, 8]
    paste(report["command"])
    assert_same_run("run", "whole")
