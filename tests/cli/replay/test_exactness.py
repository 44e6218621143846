"""A replayed step is the run's own, however the run came about."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.replay.replaying import (
    EVERY_STEP,
    POISON,
    SHORT,
    assert_is_the_runs_step,
    failed_run,
    planted,
    replay,
)
from tests.support import (
    DRAWING_HOOKS,
    EVERYTHING,
    FSDP,
    OWN_STEP,
    RELEASED_SCRIPT,
    ROOT,
    edit_script,
    summary,
    train,
    train_forked,
    weights,
    write_recipe,
)
from trainlib.run.lock import FolderLock

pytestmark = pytest.mark.slow


def keep_only(*steps, run="run"):
    for folder in Path(run, "checkpoints").iterdir():
        if int(folder.name.removeprefix("step-")) not in steps:
            shutil.rmtree(folder)


TWO_OPTIMIZERS = """
def build_optimizers(model):
    body = torch.optim.SGD(model[:2].parameters(), 0.1)
    return {"body": body, "head": torch.optim.Adam(model[4].parameters())}
"""
PLATEAU = "--scheduler.type plateau --scheduler.patience 0 --eval.every 1"
RUNS = {
    "hooks, EMA and workers": (DRAWING_HOOKS, f"{EVERYTHING} --train.num_workers 1", 1),
    "closure": ("", "--optimizer.type LBFGS --optimizer.lr 0.1 --optimizer.max_iter 3", 1),
    "two optimizers, bf16, plateau": (TWO_OPTIMIZERS, f"--train.precision bf16 {PLATEAU}", 1),
    "own step": (OWN_STEP, "--train.clip_grad_norm 0.5", 2),
    "3 processes": (DRAWING_HOOKS, EVERYTHING, 3),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_replayed_step_gives_the_runs_own_next_weights(name):
    code, options, processes = RUNS[name]
    length = f"--train.max_steps 6 {EVERY_STEP}"
    train_forked("run", write_recipe(code), SHORT, options, length, processes=processes)
    keep_only(2, 5)  # So the replay crosses the end of an epoch.
    report = replay("--step 5")
    assert_is_the_runs_step(report)
    assert len({sample["index"] for sample in report["samples"]}) == 16 and not report["notes"]
    assert all(sample["name"] == f"n°{sample['index']}" for sample in report["samples"])
    assert all(layer["grad_norm"] and layer["update_ratio"] for layer in report["layers"])


def test_a_sharded_run_is_replayed_sharded():
    train_forked("run", "--checkpoint.every 2 --train.max_steps 5", processes=2, **FSDP)
    report = replay("--step 4")
    assert report["logged_figures"]["exact"] and len(report["samples"]) == 16
    mean = sum(sample["loss"] for sample in report["samples"]) / 16
    assert mean == pytest.approx(report["loss"], rel=1e-5)


def test_the_first_step_an_epochs_last_and_the_runs_last():
    train("run", SHORT, EVERY_STEP, "--train.epochs 2")
    for step in (1, 3, 6):
        assert_is_the_runs_step(replay(f"--step {step}"))


def test_one_process_can_stand_in_for_two():
    train_forked("run", "--model.norm false --train.max_steps 5", processes=2)
    report = replay("--step 4 --processes 1")
    assert report["logged_figures"]["met"] and len(report["samples"]) == 16


def test_an_exception_on_one_of_two_processes_is_traced_to_its_sample():
    recipe = write_recipe(planted("points.y[77] = 9"))
    train_forked("run", recipe, processes=2, succeeds=False)
    report = replay("--step", str(summary("run")["step"] + 1))
    assert report["samples"][0]["index"] == 77 and "IndexError" in report["error"]


def test_an_edited_script_is_found_from_another_directory(tmp_path, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    forward = "result = model(data) "
    script = edit_script({forward: "result = model(data | {'x': data['x'] + 100}) "})
    train_forked("run", write_recipe(""), "--train.max_steps 4", script=script)
    monkeypatch.chdir(tmp_path)
    assert_is_the_runs_step(replay("--step 4", run="project/run"), "project/run")
    assert weights("found", "batch")["x"].min() > 90

    Path("project").rename("moved")
    assert_is_the_runs_step(replay("--step 4", run="moved/run"), "moved/run")


def test_the_released_script_is_replayed():
    train_forked("run", "--train.max_steps 4", script=RELEASED_SCRIPT)
    assert_is_the_runs_step(replay("--step 4"))


def test_a_run_that_the_release_stored_is_replayed():
    shutil.copytree(ROOT / "tests/fixtures/v1", "run")
    write_recipe("")
    report = replay("--step 9")  # Its first validation was of an average with the initial weights.
    assert report["logged_figures"]["met"] and report["logged_figures"]["compared"] == 10


def test_each_step_is_replayed_with_the_settings_and_processes_that_made_it():
    train("run", SHORT, "--train.epochs 1 --scheduler.type cosine")
    longer = "--resume latest --optimizer.lr 0.03 --train.epochs 2"
    train_forked("run", SHORT, longer, EVERY_STEP, processes=2)
    keep_only(3, 5)
    assert_is_the_runs_step(replay("--step 3"))
    keep_only(5)
    assert_is_the_runs_step(replay("--step 5"))


def test_a_fork_takes_its_origins_checkpoints_unless_that_has_started_anew(capsys):
    train("origin", SHORT)
    train("run", SHORT, "--resume origin/checkpoints/step-00000003 --optimizer.lr 0.03")
    keep_only(6)
    assert_is_the_runs_step(replay("--step 6"))
    assert "checkpoint of step 3" in capsys.readouterr().out
    train("origin", SHORT, "--resume never --seed 1")
    assert_is_the_runs_step(replay("--step 6"))


def test_a_damaged_checkpoint_of_a_live_run_is_passed_over_and_no_tracker_starts():
    Path("spy.py").write_text(
        "from accelerate.tracking import GeneralTracker\nfrom pathlib import Path\n"
        "class Spy(GeneralTracker):\n"
        "    name, requires_logging_directory, tracker = 'spy', False, None\n"
        "    def __init__(self, *_, **__):\n        Path('started').touch()\n"
    )
    options = write_recipe(""), EVERY_STEP, "--train.epochs 1 --log.trackers spy.Spy"
    train_forked("run", *options, fault="SIGKILL train 8")
    Path("started").unlink()
    Path("run/checkpoints/step-00000004/model.safetensors").write_bytes(b"lost")
    claim = FolderLock(Path("run"), wait=0)
    report = replay("--step 5")
    claim.release()
    assert_is_the_runs_step(report)
    assert "step-00000004" in report["notes"][0] and not Path("started").exists()
    assert replay("--step 7")["logged_figures"]["met"] is None
    assert replay("--step 40") == 2


def test_changed_data_are_said_not_to_meet_the_figures(capsys, monkeypatch):
    code = planted("data['train'] = Points(int(os.environ.get('SIZE', 203)), 3, 0.1)")
    train("run", write_recipe(code), "--train.max_steps 5")
    monkeypatch.setenv("SIZE", "204")
    assert replay("--step 5")["logged_figures"]["met"] is False
    assert "the samples in train" in capsys.readouterr().out


def test_a_death_that_does_not_repeat_is_not_met():
    train_forked("run", fault="nan train 3")
    report = replay()
    assert report["step"] == 3 and report["logged_figures"]["met"] is False


def test_a_run_from_before_the_summary_recorded_divergence_gets_its_bad_step():
    failed_run(write_recipe(POISON))
    record = summary("run")
    step, _ = record.pop("diverged_at"), record.pop("diverged")
    Path("run/summary.json").write_text(json.dumps(record))
    report = replay()
    assert report["step"] == step and report["samples"][0]["index"] == 77


def test_mistakes_are_named(capsys):
    failed_run(write_recipe(POISON))
    Path("empty").mkdir()
    Path("mine").mkdir(), Path("mine/report.json").write_text("{}")
    Path("own.py").write_text("import torch\ntorch.ones(1, requires_grad=True).backward()")
    mistakes = {
        "--step 0": "step 0",
        "--step 30": "step 30",
        "--to run/here": "run/here",
        "--to mine": "mine/report.json",
        "--script none.py": "none.py",
        "--script own.py": "a custom training loop",
        "--processes 0": "--processes",
    }
    for options, cause in mistakes.items():
        assert replay(options) == 2 and cause in capsys.readouterr().err
    assert replay(run="empty") == 2 and "empty" in capsys.readouterr().err
    Path("mine.py").unlink(), Path("run/code/mine.py").unlink()
    assert replay() == 2 and "mine.py" in capsys.readouterr().err
    assert not Path("found").exists()


def test_pdb_stops_inside_compute_loss_at_the_step():
    code = "def on_step_before(progress):\n    global STEP\n    STEP = progress.step + 1"
    train("run", write_recipe(code), "--train.max_steps 9 --train.micro_batch_size 6")
    command = [sys.executable, "-m", "trainlib", "replay", "run", "--step", "7", "--pdb"]
    typed = "p 'at', STEP, len(batch['y'])\nc\nnext\np 'again', STEP\nq\n"
    output = subprocess.run(command, input=typed, capture_output=True, text=True).stdout
    assert "compute_loss()" in output and "('at', 7, 6)" in output and "('again', 7)" in output
    report = json.loads(Path("replays/run-step-7/report.json").read_bytes())
    assert report["logged_figures"]["exact"]
