"""Arguments from Python, and the help of train.py and of `trainlib`."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import trainlib as tl
from tests.support import ROOT, write_recipe
from trainlib.cli.main import main

RECIPE = """
def build_data(path, token: str = "", size: int = 8): ...
def build_model(info, widths: tuple[int, ...] = (4, 2)): ...
"""


@pytest.mark.parametrize(
    "value", [1e-2, 1e-05, 1e16, -3, True, False, None, [1, "2", "a,b", None], {"k": "猫"}]
)
def test_an_argument_from_python_keeps_its_value_and_type(value):
    found = tl.parse_config(tl.Config, argv=["--recipe", "a.py", "--model.x", value]).model["x"]
    assert found == value and type(found) is type(value)


def test_paths_and_numpys_numbers_are_arguments_too():
    Path("a b.yaml").write_text("train: {epochs: 2}")
    argv = ["--config", Path("a b.yaml"), "--output_dir", Path("1.10"), "--seed", np.int64(7)]
    cfg = tl.parse_config(tl.Config, argv=argv)
    assert (cfg.train.epochs, cfg.output_dir, cfg.seed) == (2, "1.10", 7)


def show_help(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        tl.parse_config(tl.Config, argv=[*arguments, "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("columns", [60, 80, 120])
def test_the_help_has_sections_and_fits_the_terminal(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    Path("mine.py").write_text(RECIPE)
    shown = show_help(capsys, "--recipe", "mine.py", "--data.path", "long" * 50)
    assert "\n\nTraining:\n  --train.epochs 10 " in shown and "longlong" in shown
    assert columns - 10 < max(map(len, shown.splitlines())) < columns


def test_the_help_lists_a_recipes_settings_with_the_configs_values(capsys, monkeypatch):
    monkeypatch.setenv("HELP_TOKEN", "top-secret")
    Path("mine.py").write_text(RECIPE)
    Path("a.yaml").write_text("recipe: mine.py\ndata: {size: 5, token: '${oc.env:HELP_TOKEN}'}")
    shown = show_help(capsys, "config=a.yaml").partition("The recipe mine.py:\n")[2]
    assert [" ".join(line.split()) for line in shown.splitlines()] == [
        "--data.path (required)",
        "--data.token str (set to ${oc.env:HELP_TOKEN})",
        "--data.size 8 int (set to 5)",
        "--model.widths [4, 2] tuple[int, ...]",
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--recipe mine.py", "No module named 'not_there'"), ("--config a.yaml", "does not exist")],
)
def test_a_broken_recipe_or_config_still_gives_the_general_help(capsys, arguments, cause):
    Path("mine.py").write_text("import not_there")
    shown = " ".join(show_help(capsys, *arguments.split()).split())
    assert "--train.epochs 10" in shown and cause in shown


def test_the_command_has_examples_and_a_version(capsys):
    for option in ("--help", "--version"):
        with pytest.raises(SystemExit, match="0"):
            main([option])
    shown = capsys.readouterr().out
    assert "examples:\n  trainlib new " in shown
    assert shown.endswith(f"\ntrainlib {metadata.version('trainlib')}\n")


@pytest.mark.parametrize("command", [[ROOT / "train.py"], ["-m", "trainlib"]])
def test_help_into_a_closed_pipe_is_quiet(command):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        done = subprocess.run(
            [sys.executable, *command, "--help"], stdout=pipe, stderr=subprocess.PIPE, cwd=ROOT
        )
    assert done.returncode in (0, 141) and done.stderr == b""


@pytest.mark.system
def test_a_recipe_that_prints_gives_no_traceback_when_a_command_is_piped():
    recipe = write_recipe(
        "def on_step_before():\n    print('a step', flush=True)\nprint(flush=True)"
    )
    command = [sys.executable, "-m", "trainlib", "lr", "--script", ROOT / "train.py"]
    command += ["--steps", "22", *recipe.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
