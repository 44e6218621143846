"""`--mode export`: the export of a stored run."""

import shutil
from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.support import (
    FSDP,
    RELEASED_SCRIPT,
    ROOT,
    TOY,
    assert_equal,
    main,
    snapshot,
    summary,
    train,
    train_forked,
    weights,
    write_recipe,
)

EXPORT = """
def export(model, folder):
    assert not model.training
    torch.save(dict(model.state_dict()), folder / "weights.pt")
"""
FIRST_IS_BEST = "--eval.goal max --train.epochs 2"  # Since the loss falls.


def exported(folder="run/export"):
    return torch.load(Path(folder, "weights.pt"))


def test_an_export_that_was_written_afterwards_gets_the_best_weights(capsys):
    train("run", write_recipe(""), FIRST_IS_BEST, "--log.level error")
    before = snapshot("run")
    write_recipe(EXPORT)
    result = main("--mode export --output_dir run")
    assert_equal(exported(), weights("run", "best"))
    assert (result["step"], result["folder"], summary("run")["step"]) == (13, "run/export", 26)
    assert capsys.readouterr().out == "Exported run/best.safetensors to run/export\n"
    after = snapshot("run")
    del after[Path("export/weights.pt")]
    assert after == before


def test_an_earlier_export_is_backed_up():
    train("run", write_recipe(EXPORT), FIRST_IS_BEST)
    Path("run/export/notes.txt").write_text("mine")
    earlier = snapshot("run/export")
    main("--mode export --output_dir run --eval.weights last")
    assert_equal(exported(), weights("run"))
    assert snapshot("run/replaced/1/export") == earlier


def test_a_failed_export_changes_nothing():
    train("run", write_recipe(EXPORT), "--train.max_steps 1")
    before = snapshot("run")
    write_recipe(EXPORT + "    1 / 0\n")
    with pytest.raises(ZeroDivisionError):
        main("--mode export --output_dir run")
    assert snapshot("run") == before


def test_a_recipe_without_an_export_is_told_to_add_one():
    train("run", "--train.max_steps 1")
    with pytest.raises(tl.UserError, match=r"has no export\(model, folder\)"):
        main("--mode export --output_dir run")


def test_the_data_are_built_if_they_are_there(capsys):
    code = """
from pathlib import Path
WORDS, toy_data = [], build_data
def build_data():
    WORDS.extend(Path("words.txt").read_text().split())
    return toy_data()
def export(model, folder):
    (folder / "words.txt").write_text(",".join(WORDS))
"""
    Path("words.txt").write_text("a b")
    train("run", write_recipe(code), "--train.max_steps 1")
    main("--mode export --output_dir run")
    assert Path("run/export/words.txt").read_text() == "a,b"
    Path("words.txt").unlink()
    assert main("--mode export --output_dir run")["step"] == 1
    assert "warning: Exporting without the data" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("v1", TOY), ("v2", ROOT / "tests/fixtures/v2-recipe.py"), ("v3", "run/code/curriculum.py")],
)
def test_an_unfinished_run_of_an_earlier_release_is_exported(name, recipe):
    shutil.copytree(ROOT / "tests/fixtures" / name, "run")
    Path("mine.py").write_text(Path(recipe).read_text() + EXPORT)
    main("--mode export --output_dir run --recipe mine.py")
    assert_equal(exported(), weights("run", "best"))


def test_a_sharded_model_is_exported_whole():
    recipe = write_recipe(EXPORT)
    train("run", recipe, "--train.max_steps 2")
    shutil.rmtree("run/export")
    train_forked("run", recipe, "--mode export", processes=2, **FSDP)
    assert_equal(exported(), weights("run", "best"))


@pytest.mark.parametrize("script", [RELEASED_SCRIPT, ROOT / "tests/fixtures/v3/code/train.py"])
def test_a_script_without_the_mode_says_so_and_writes_nothing(script):
    recipe = write_recipe(EXPORT)
    before = snapshot(train("run", recipe, "--train.max_steps 1"))
    statuses, output = train_forked("run", recipe, "--mode export", script=script, succeeds=False)
    assert statuses == [2] and "This script has no --mode export" in output
    assert snapshot("run") == before
