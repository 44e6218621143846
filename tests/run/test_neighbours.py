"""A module beside the recipe wins over one of the template's with the same name."""

import importlib
import sys
from pathlib import Path

import pytest

import trainlib as tl
from tests.support import ROOT, fork, main, run_script, weights, write_recipe
from trainlib.cli.replay import replay

SHORT = "--recipe other/mine.py --train.max_steps 2 --output_dir run"


def write_project(module, file):
    Path("other", file).parent.mkdir(parents=True)
    Path("other", file).write_text("WIDTH = 7")
    code = f"from {module} import WIDTH\nplain = build_model\n"
    write_recipe(code + "def build_model(info): return plain(info, width=WIDTH)", "other/mine.py")


@pytest.mark.parametrize("is_imported", [False, True])
@pytest.mark.parametrize(
    ("module", "file"),
    [
        ("train", "train.py"),
        ("recipes", "recipes/__init__.py"),
        ("recipes.blank", "recipes/blank.py"),
        ("examples", "examples.py"),
    ],
)
def test_the_recipe_gets_its_neighbour_and_the_caller_keeps_ours(
    module, file, is_imported, monkeypatch
):
    write_project(module, file)
    monkeypatch.delitem(sys.modules, module, raising=False)
    ours = importlib.import_module(module) if is_imported else None
    main(SHORT)
    assert len(weights("run")["0.weight"]) == 7
    Path("other", file).write_text("WIDTH = 9")
    assert len(tl.load_run("run")[0].weight) == 7
    assert sys.modules.get(module) is ours
    if module in ("train", "recipes.blank"):  # Ours are files too, so a later import finds them.
        assert not hasattr(importlib.import_module(module), "WIDTH")


@pytest.mark.slow
def test_a_run_keeps_both_the_script_and_a_module_of_its_name_and_is_replayed():
    write_project("train", "train.py")
    statuses, output, _ = fork(run_script, ROOT / "train.py", *SHORT.split())
    assert statuses == [0], output
    assert Path("run/code/train.py").read_text() == "WIDTH = 7"
    assert Path("run/code/script/train.py").read_bytes() == (ROOT / "train.py").read_bytes()
    Path("other/train.py").write_text("WIDTH = 9")
    replay(Path("run"), step=2)
    assert '"exact": true' in Path("replays/run-step-2/report.json").read_text()
