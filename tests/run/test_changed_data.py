"""A result belongs to its data."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.support import ROOT, assert_same_run, summary, train, train_forked, write_recipe

FROM_FILES = """
def build_data(path: str = "data", noise: float = 0.1):
    data = {}
    for file in sorted(__import__("pathlib").Path(path).glob("*.pt")):
        data[file.stem] = points = Points(0, 0, noise if file.stem == "train" else 0.0)
        points.x, points.y = torch.load(file)
        points.content_hash = tl.hash_files(file)
    return data
"""


def write_split(name, size, seed=0):
    x = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))
    Path("data").mkdir(exist_ok=True)
    torch.save((x, (x[:, 0] > 0).long()), f"data/{name}.pt")


@pytest.fixture
def recipe():
    write_split("train", 64), write_split("val", 20, seed=1)
    return write_recipe(FROM_FILES)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (("val", 24, 1), "samples in val: 20 -> 24"),
        (("val", 20, 7), "content of val"),
        (("train", 64, 7), "content of train"),
        (("test", 5, 7), r"splits: \[train, val\] -> \[test, train, val\]"),
    ],
)
def test_a_change_to_any_split_is_noticed(recipe, change, named):
    train("run", recipe)
    write_split(*change)
    with pytest.raises(tl.UserError, match=named):
        train("run", recipe)


def test_the_size_of_val_counts_without_a_hash():
    train("run", write_recipe(""))
    with pytest.raises(tl.UserError, match="samples in val: 37 -> 40"):
        train("run", write_recipe("build_data.__defaults__ = (203, 40, 0.1)"))


def test_the_best_figure_is_that_of_the_best_weights_on_todays_data(recipe, capsys):
    options = "--eval.goal max --resume latest"  # So that an early, high loss would stay the best.
    train("run", recipe, options)
    write_split("val", 24, seed=5)
    train("run", recipe, options)
    assert "Its metrics are from before" in capsys.readouterr().out
    train("run", recipe, options, "--train.epochs 5")
    train("run", recipe, "--mode eval")
    scored = json.loads(Path("run/eval-val.json").read_text())
    assert scored["metrics"] == summary("run")["best"]["metrics"] and scored["step"] > 12


def test_moving_the_data_changes_nothing(recipe):
    train_forked("run", recipe, "--data.path data", fault="SIGTERM train 6")
    shutil.copytree("data", "elsewhere", copy_function=shutil.copy)
    shutil.rmtree("data")
    with pytest.raises(tl.UserError, match=r"data\.noise"):
        train("run", recipe, "--data.path elsewhere --data.noise 0.2")
    train("run", recipe, "--data.path elsewhere")
    assert "Resuming at step 6" in Path("run/train.log").read_text()
    assert_same_run("run", train("whole", recipe, "--data.path elsewhere"))


def test_without_hashes_another_path_is_another_run(recipe):
    recipe = write_recipe(FROM_FILES.replace("points.content_hash", "_"))
    train("run", recipe, "--data.path data")
    shutil.copytree("data", "elsewhere")
    with pytest.raises(tl.UserError, match="data.path: data -> elsewhere"):
        train("run", recipe, "--data.path elsewhere")


def test_a_released_run_has_no_record_of_its_data_and_resumes():
    shutil.copytree(ROOT / "tests/fixtures/v1", "run")
    recipe = write_recipe("Points.content_hash = 'abc'")
    train("run", recipe, "--model.width 4 --train.ema_decay 0.9 --scheduler.type cosine")
    assert "Resuming at step 17" in Path("run/train.log").read_text()
    assert summary("run")["settings"]["content of val"] == "abc"
    assert not Path("run/config.resolved.yaml").exists()


def test_a_chain_of_streams_has_no_size():
    code = "class Stream(torch.utils.data.IterableDataset):\n"
    code += "    def __iter__(self): return (Points(5, 2, 0)[i] for i in range(5))\n"
    code += "def build_data(): return {'train': Points(20, 1, 0), 'val': Stream() + Stream()}"
    assert "samples in val" not in summary(train("run", write_recipe(code)))["settings"]
