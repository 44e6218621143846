"""`train.precision: auto` follows the hardware, except that a run keeps the one it began with."""

from pathlib import Path

import pytest

import trainlib as tl
from tests.support import BASE, assert_same_run, main, summary, train, write_recipe
from trainlib.distributed import accelerator
from trainlib.errors import Interrupted

AUTO = "--train.precision auto"
STOPS_ONCE = """
import os, pathlib, signal
def on_step_after(progress):
    if progress.step == 5 and pathlib.Path("stop").exists():
        os.remove("stop")
        signal.raise_signal(signal.SIGTERM)
"""


@pytest.fixture
def hardware(monkeypatch):
    def choose(precision):
        monkeypatch.setattr(accelerator, "cpu_has_bf16", lambda: precision == "bf16")

    return choose


def precision_of(run):
    return summary(run)["settings"]["train.precision"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_it_trains_as_the_precision_of_the_hardware_does(hardware, precision):
    hardware(precision)
    assert_same_run(train("auto", AUTO), train("named", f"--train.precision {precision}"))
    assert f"precision: {precision}" in Path("auto/config.yaml").read_text()


def test_build_accelerator_takes_it_too(hardware):
    hardware("bf16")
    assert tl.build_accelerator(precision="auto").mixed_precision == "bf16"


@pytest.mark.parametrize(
    ("first", "then", "resume", "folder"),
    [
        ("fp32", "bf16", "", "runs/stops"),
        ("bf16", "fp32", "--output_dir runs/stops", "runs/stops"),
        ("bf16", "fp32", "--output_dir b --resume runs/stops/checkpoints/step-00000005", "b"),
    ],
)
def test_a_resume_on_other_hardware_keeps_the_runs(hardware, first, then, resume, folder):
    command = [*BASE, write_recipe(STOPS_ONCE, "stops.py"), AUTO]
    hardware(first)
    main(*command, "--output_dir whole")
    Path("stop").touch()
    with pytest.raises(Interrupted):
        main(*command)
    hardware(then)
    main(*command, resume)
    assert precision_of(folder) == first
    assert summary(folder)["metrics"] == summary("whole")["metrics"]


def test_a_run_with_a_typed_precision_is_not_taken_for_that_of_auto(hardware):
    command = [*BASE, write_recipe(STOPS_ONCE, "stops.py")]
    hardware("bf16")
    for precision in (AUTO, "--train.precision fp32"):
        Path("stop").touch()
        with pytest.raises(Interrupted):
            main(*command, precision)
    finished = main(*command, AUTO)
    assert Path(finished["folder"]).name == "stops"
    assert main(*command, AUTO, "--mode eval")["metrics"] == finished["best"]["metrics"]


def test_the_launchers_precision_comes_first(hardware, monkeypatch):
    hardware("fp32")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert precision_of(train("run", AUTO)) == "bf16"


def test_eval_on_other_hardware_keeps_the_runs(hardware):
    hardware("bf16")
    trained = main(*BASE, AUTO)
    main(*BASE, AUTO, "--seed 1")
    hardware("fp32")
    assert main(*BASE, AUTO, "--mode eval")["metrics"] == trained["best"]["metrics"]


def test_a_new_run_follows_the_new_hardware(hardware):
    hardware("bf16")
    main(*BASE, AUTO)
    hardware("fp32")
    main(*BASE, AUTO)
    main(*BASE, AUTO, "--output_dir runs/toy --resume never")
    assert precision_of("runs/toy-2") == precision_of("runs/toy") == "fp32"
