import runpy
from pathlib import Path

import pytest

from tests.recipes.test_configs import SMALLER
from tests.support import ROOT, snapshot, summary, words
from trainlib.cli.main import main


def new(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["new", *arguments])
    return ended.value.code


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["blank", "depth", "navigation", "frame_order", "anticipation", "language"]
)
def test_a_new_project_trains_from_its_own_copies(recipe, capsys, monkeypatch):
    assert new("my project", "--recipe", recipe) == 0
    assert "cd 'my project' && accelerate launch train.py" in capsys.readouterr().out
    monkeypatch.chdir("my project")
    assert [path.stem for path in Path("recipes").iterdir()] == [recipe]
    assert Path("train.py").read_bytes() == (ROOT / "train.py").read_bytes()
    runpy.run_path("train.py")["main"](words(SMALLER.get(recipe, ""), "--train.max_steps 2"))
    assert summary("runs/default")["status"] == "finished"


def test_nothing_is_overwritten_and_nothing_half_made(capsys):
    Path("mine/configs").mkdir(parents=True)
    Path("mine/configs/default.yaml").write_text("mine")
    assert new("mine") == 2 and "default.yaml exists already" in capsys.readouterr().err
    assert new("mine", "--recipe", "imgaes") == 2 and "'images'" in capsys.readouterr().err
    assert snapshot("mine") == {Path("configs/default.yaml"): b"mine"}
