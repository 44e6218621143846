"""Which run a command means. Each command that a message gives is run, too."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest

import trainlib as tl
from tests.support import (
    assert_equal,
    launch,
    main,
    snapshot,
    summary,
    weights,
)

RECIPE = """
import json, os, signal, torch
from pathlib import Path
from torch import nn
def build_data(path: str = "data.json", scale: float = 1.0):
    x = scale * torch.tensor(json.loads(Path(path).read_text()))[:, None]
    return {"train": x, "val": x[::2]}
def build_model(): return nn.Sequential(nn.Linear(1, 4), nn.ReLU(), nn.Linear(4, 1))
def compute_loss(model, x): return (model(x) - x.sin()).square().mean()
def on_step_after(progress):
    if progress.step == 3 and os.environ.get("STOP"): signal.raise_signal(signal.SIGTERM)
    assert progress.step != 3 or not os.environ.get("FAIL")
"""
R = "--recipe r.py --train.batch_size 8 --train.epochs 3"


@pytest.fixture(autouse=True)
def project(fresh_start):
    Path("r.py").write_text(RECIPE)
    write_data(16)


def write_data(rows, name="data.json"):
    Path(name).write_text(json.dumps([row / rows for row in range(rows)]))


def edit(name="r.py", old="ReLU", new="Sigmoid"):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def cut_short(*options, by="STOP"):
    """Return the exception that ends the run at step 3."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(BaseException) as caught:
        patch.setenv(by, "1")
        main(*options)
    assert caught.type is (tl.Interrupted if by == "STOP" else AssertionError)
    return caught.value


def refusal(*options):
    with pytest.raises(tl.UserError) as caught:
        main(*options)
    return str(caught.value)


def run_printed(text, after):
    """Run the command that follows these words."""
    command = shlex.split(re.search(rf"{after}[^\n]*?(?:run:|\n ) (python .*)", text)[1])
    assert "--output_dir" in command
    return main(*map(Path, command[2:]))


def statuses():
    return {folder.name: summary(folder)["status"] for folder in Path("runs").iterdir()}


def test_the_newest_run_with_the_same_settings_and_code_is_resumed():
    cut_short(R), cut_short(R, "--optimizer.lr 0.1")
    main(R)
    assert statuses() == {"r": "finished", "r-2": "interrupted"}


def test_a_folder_numbered_1_is_not_taken_for_the_first_run():
    cut_short(R, "--output_dir runs/r-1"), main(R)
    assert statuses() == {"r": "finished", "r-1": "interrupted"}


def test_a_finished_run_is_not_reused_unless_output_dir_names_it():
    main(R), main(R)
    before = snapshot("runs")
    assert statuses() == {"r": "finished", "r-2": "finished"}
    assert main(R, "--output_dir runs/r") == summary("runs/r") and snapshot("runs") == before


def test_latest_gives_no_finished_result_as_its_own():
    main(R)
    message = refusal(R, "--resume latest")
    assert run_printed(message, "To see its results") == summary("runs/r")


@pytest.mark.parametrize("by", ["STOP", "FAIL"])
def test_an_edit_starts_a_new_run_and_one_line_continues_the_old_one(by, capsys):
    cut_short(R, by=by), cut_short(R, "--optimizer.lr 0.1", by=by)
    edit()
    main(R)
    before = snapshot("runs/r-2")
    assert statuses()["r-3"] == "finished" != statuses()["r"]
    run_printed(capsys.readouterr().out, "Starting runs/r-3. To continue the unfinished runs/r ")
    assert statuses()["r"] == "finished" and snapshot("runs/r-2") == before


@pytest.mark.parametrize("options", ["", "--resume never"])
def test_a_stopped_run_gives_the_command_that_continues_it(options, capsys):
    cut_short(R, options)
    run_printed(capsys.readouterr().out, "To continue")
    assert statuses() == {"r": "finished"}
    assert "Resuming at step 3" in Path("runs/r/train.log").read_text()


def test_a_failed_run_refuses_an_edit_and_its_error_gives_the_command_that_accepts_it():
    error = cut_short(R, by="FAIL")
    edit(old="assert progress", new="assert 1 or progress")
    assert "the code of r.py" in refusal(R, "--output_dir runs/r")
    run_printed(error.__notes__[0], "to continue")
    assert "Resuming at step 2" in Path("runs/r/train.log").read_text()
    main(R, "--output_dir whole")
    assert_equal(weights("runs/r"), weights("whole"))


@pytest.mark.parametrize(
    ("words", "expected", "has_resumed"),
    [
        ("To continue it", {"r": "finished"}, True),
        ("To back it up and start over", {"r": "finished"}, False),
        ("To leave it", {"r": "interrupted", "r-2": "finished"}, False),
    ],
)
def test_other_data_are_refused_and_each_command_does_what_it_says(words, expected, has_resumed):
    cut_short(R)
    write_data(15)
    run_printed(refusal(R), words)
    assert statuses() == expected
    assert ("Resuming" in Path("runs/r/train.log").read_text()) == has_resumed


def test_a_repeated_fork_refuses_other_data():
    main(R, "--output_dir source --train.epochs 1")
    cut_short(R, "--resume source")
    write_data(15)
    assert "samples in train: 16 -> 15" in refusal(R, "--resume source")


def test_latest_continues_the_unfinished_run_with_its_settings():
    cut_short(R), cut_short(R, "--optimizer.lr 0.1")
    edit()
    main(R, "--resume latest")
    assert statuses() == {"r": "finished", "r-2": "interrupted"}


def test_latest_extends_the_newest_run_unless_an_older_one_fits_better():
    main(R), main(R, "--optimizer.lr 0.1")
    assert main(R, "--optimizer.lr 0.1 --train.epochs 4 --resume latest")["folder"].endswith("r-2")
    message = refusal(R, "--train.epochs 5 --resume latest")
    assert run_printed(message, r"runs/r \(")["step"] == summary("runs/r")["step"] == 10


def test_eval_takes_the_run_with_its_settings_and_code():
    first, second = main(R), main(R, "--optimizer.lr 0.1")
    edit()
    third = main(R)
    assert main(R, "--mode eval")["metrics"] == third["best"]["metrics"]
    edit(old="Sigmoid", new="ReLU")
    assert main(R, "--mode eval")["metrics"] == first["best"]["metrics"]
    assert main(R, "--mode eval --optimizer.lr 0.1")["metrics"] == second["best"]["metrics"]
    assert main(R, "--mode eval --eval.split train")["file"] == "runs/r/eval-train.json"


def test_eval_takes_the_only_run_and_lists_several_that_do_not_fit():
    first = main(R, "--optimizer.lr 0.1")
    assert main(R, "--mode eval")["metrics"] == first["best"]["metrics"]
    main(R, "--optimizer.lr 0.2")
    message = refusal(R, "--mode eval")
    assert "runs/r-2 (optimizer.lr: 0.2 -> 0.001)" in message
    assert run_printed(message, r"runs/r \(")["metrics"] == first["best"]["metrics"]


def test_eval_with_an_edited_config_stops_and_gives_both_commands():
    Path("my.yaml").write_text("recipe: r.py\ndata: {scale: 1}\ntrain: {epochs: 1}")
    recorded = main("--config my.yaml")["metrics"]
    edit("my.yaml", "scale: 1", "scale: 3")
    typed = main("--config my.yaml --mode eval --data.scale 3")["metrics"]
    message = refusal("--config my.yaml --mode eval")
    assert "data.scale" in message and typed != recorded
    assert run_printed(message, "the run's settings")["metrics"] == recorded
    assert run_printed(message, "the edited ones")["metrics"] == typed


def test_neither_a_typed_setting_of_the_training_nor_another_section_is_an_edit():
    Path("my.yaml").write_text("recipe: r.py\ndata: {scale: 1}\ntrain: {epochs: 1}")
    recorded = main("--config my.yaml --data.scale 2")["metrics"]
    edit("my.yaml", "epochs: 1", "epochs: 2")
    assert main("--config my.yaml --mode eval")["metrics"] == recorded


@pytest.mark.system
def test_a_printed_command_starts_as_many_processes_as_the_launch_had():
    launcher = "accelerate launch --multi_gpu --num_processes 2"
    output = launch(launcher, *R.split(), STOP="1").communicate()[0]
    assert os.system(re.search("this command:\n(.*)", output)[1]) == 0
    launches = summary("runs/r")["launches"]
    assert statuses() == {"r": "finished"} and {each["processes"] for each in launches} == {2}


def test_other_predict_settings_do_not_make_the_run_to_evaluate_ambiguous():
    Path("r.py").write_text(RECIPE + "def predict(model, x, beams=1): return {'y': model(x)}")
    main(R)
    main(R, "--seed 1")
    assert Path(main(R, "--mode eval --predict.beams 4")["file"]).parent == Path("runs/r")
