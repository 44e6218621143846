import logging
import random
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.state import PartialState

import trainlib as tl
from tests.recipes.language.tiny import save_chat_model
from tests.recipes.test_configs import command
from tests.support import (
    ROOT,
    assert_equal,
    edit_script,
    main,
    reset_accelerate,
    snapshot,
    train,
    train_forked,
    weights,
    write_recipe,
)

SHORT = "--train.epochs 1"


def elsewhere():
    Path("elsewhere").mkdir()
    return chdir("elsewhere")


def test_the_model_has_the_chosen_weights_and_is_in_eval_mode():
    run = train("run", "--eval.goal max --model.width 5")  # So that the best is not the last.
    before, model = snapshot(run), tl.load_run("run")
    assert_equal(dict(model.state_dict()), weights(run, "best"))
    assert_equal(dict(tl.load_run(run, weights="last").state_dict()), weights(run))
    assert not torch.equal(model[0].weight, weights(run)["0.weight"])
    assert not any(module.training for module in model.modules()) and snapshot(run) == before


NEEDS_FILES = """
from pathlib import Path
def build_data():
    return {"train": Points(int(Path("data.txt").read_text()), 1, 0.0)}
def build_model(info, run_mode):
    import layers
    model = nn.Sequential(nn.Linear(6, int(Path("width.txt").read_text())), layers.head(info))
    model.projection, model.mode = torch.randn(3), run_mode
    if run_mode == "train":
        torch.save(model.projection, "projection.pt")
    return model
"""


def make_project(name, width, output_dir="runs/a"):
    Path(name).mkdir()
    with chdir(name):
        Path("data.txt").write_text("32")
        Path("width.txt").write_text(str(width))
        head = f"head = lambda info: torch.nn.Linear({width}, info['classes'])"
        Path("layers.py").write_text(f"import torch\n{head}")
        train(output_dir, write_recipe(NEEDS_FILES), SHORT)
        Path("data.txt").unlink()


def test_runs_of_two_projects_load_from_anywhere_without_their_data():
    make_project("first", 4, Path("outside").absolute())
    make_project("second", 7)
    Path("second").rename("moved")
    with elsewhere():
        first, second = tl.load_run("../outside"), tl.load_run("../moved/runs/a")
        assert Path.cwd().name == "elsewhere"
    assert (first[1].in_features, second[1].in_features, first.mode) == (4, 7, "eval")
    assert_equal(first.projection, torch.load("first/projection.pt"))


def test_a_run_of_the_release_loads_from_anywhere():
    shutil.copytree(ROOT / "tests/fixtures/v1", "project/run")
    write_recipe("", "project/mine.py")
    with elsewhere():
        model = tl.load_run("../project/run")
    assert_equal(dict(model.state_dict()), weights(ROOT / "tests/fixtures/v1", "best"))


def test_the_callers_process_stays_as_it_was():
    meddling = """
import logging
torch.set_num_threads(3), torch.manual_seed(5), torch.use_deterministic_algorithms(True)
logging.getLogger().addHandler(logging.NullHandler())
"""
    train("run", write_recipe(meddling), SHORT)
    reset_accelerate()

    def state():
        loggers = logging.getLogger(), logging.getLogger("trainlib")
        return (
            (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
            (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()),
            [(list(each.handlers), each.level, each.propagate) for each in loggers],
            (dict(PartialState._shared_state), set(sys.path)),
        )

    before = state()
    tl.load_run("run")
    assert state() == before


def test_a_recipe_can_load_its_teacher_as_it_trains():
    code = """
plain_model = build_model
def build_model(info, teacher=None):
    if teacher:
        tl.load_run(teacher)
    assert not teacher or sys.modules[__name__].Points is Points
    return plain_model(info)
"""
    train("teacher", write_recipe(code), SHORT)
    train("pupil", "--recipe mine.py --model.teacher teacher", SHORT)
    assert_equal(weights("pupil"), weights("teacher"))


@pytest.mark.slow
def test_a_run_of_a_script_with_settings_of_its_own_loads():
    field = "[('plots', int, 4)], bases=(tl.Config,)"
    own = f"tl.parse_config(__import__('dataclasses').make_dataclass('Mine', {field}),"
    train_forked("run", "--plots 2", SHORT, script=edit_script({"tl.parse_config(tl.Config,": own}))
    assert_equal(dict(tl.load_run("run").state_dict()), weights("run", "best"))


def test_what_is_missing_is_named():
    with pytest.raises(tl.UserError, match="nothing does not exist"):
        tl.load_run("nothing")
    with pytest.raises(tl.UserError, match="is not a run's folder"):
        tl.load_run(".")
    train("run", write_recipe(""), SHORT)
    Path("mine.py").unlink(), Path("run/code/mine.py").unlink()
    with pytest.raises(tl.UserError, match="code/mine.py is missing.*recipe"):
        tl.load_run("run")
    write_recipe("# A remark.", "other.py")
    assert_equal(dict(tl.load_run("run", recipe="other.py").state_dict()), weights("run", "best"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["default", "depth_mono", "navigation", "frame_order", "blank"])
def test_a_run_of_each_recipe_loads(name, monkeypatch):
    monkeypatch.setattr(tl.Run, "analyze", lambda *_: None)
    options = map(Path, command(ROOT / f"configs/{name}.yaml"))
    smaller = "--eval.max_samples 4 --eval.weights last" + " --data.path null" * (name == "default")
    main(*options, smaller, "--output_dir run")
    with elsewhere():
        assert_equal(dict(tl.load_run("../run").state_dict()), weights("../run"))


@pytest.mark.slow
def test_a_lora_run_on_a_local_base_loads_from_anywhere():
    save_chat_model("base")
    options = "--model.name base --data.length 64 --train.max_steps 2 --eval.max_samples 2"
    main("--config", ROOT / "configs/chat.yaml", options, "--eval.weights last --output_dir run")
    with elsewhere():
        state = tl.load_run("../run").state_dict()
    adapters = {key: value for key, value in weights("run").items() if "lora_B" in key}
    assert adapters and all(value.any() for value in adapters.values())
    assert_equal({key: state[key] for key in adapters}, adapters)
