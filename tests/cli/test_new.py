import re
import runpy
from pathlib import Path

import pytest
import yaml

from tests.recipes.test_configs import SMALLER
from tests.support import ROOT, snapshot, summary, words
from trainlib.cli.main import main


def new(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["new", *arguments])
    return ended.value.code


@pytest.mark.parametrize("recipe", [path.stem for path in (ROOT / "recipes").glob("[!._]*")])
def test_a_new_project_has_one_whole_recipe_and_a_default_config_for_it(recipe):
    assert new("mine", "--recipe", recipe) == 0
    copies = snapshot("mine")
    default = yaml.safe_load(copies.pop(Path("configs/default.yaml")))
    assert f"`{recipe}`" in copies.pop(Path("README.md")).decode()
    assert copies == {name: (ROOT / name).read_bytes() for name in copies}
    assert list(Path("mine/recipes").iterdir()) == [Path("mine", default["recipe"])]
    own = {file.relative_to(ROOT) for file in (ROOT / default["recipe"]).glob("*.py")}
    assert Path(default["recipe"]).stem == recipe and own <= copies.keys()
    for file in filter(
        lambda file: file.suffix in (".py", ".yaml", ".md"), Path("mine").rglob("*")
    ):
        named = re.findall(
            r"\b(?:docs|configs|examples|launch|recipes)/[\w/]+\.\w+", file.read_text()
        )
        assert [name for name in named if not Path("mine", name).exists()] == [], file


def test_a_readme_that_is_there_stays():
    Path("README.md").write_text("Mine.")
    assert new(".", "--recipe", "blank") == 0 and Path("README.md").read_text() == "Mine."


@pytest.mark.parametrize("recipe", ["images", "language"])
def test_a_new_project_holds_only_what_its_user_edits(recipe):
    new("mine", "--recipe", recipe)
    code = [text for name, text in snapshot("mine").items() if name.suffix in (".py", ".yaml")]
    assert sum(text.count(b"\n") for text in code) < (1050 if recipe == "language" else 700)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["blank", "anticipation"])
def test_a_new_project_trains_from_its_own_copies(recipe, capsys, monkeypatch):
    assert new("my project", "--recipe", recipe) == 0
    assert "cd 'my project' && accelerate launch train.py" in capsys.readouterr().out
    monkeypatch.chdir("my project")
    runpy.run_path("train.py")["main"](words(SMALLER.get(recipe, ""), "--train.max_steps 2"))
    assert summary("runs/default")["status"] == "finished"


def test_nothing_is_overwritten_and_nothing_half_made(capsys):
    Path("mine/configs").mkdir(parents=True)
    Path("mine/configs/default.yaml").write_text("mine")
    assert new("mine") == 2 and "default.yaml exists already" in capsys.readouterr().err
    assert new("mine", "--recipe", "imgaes") == 2 and "'images'" in capsys.readouterr().err
    assert snapshot("mine") == {Path("configs/default.yaml"): b"mine"}
