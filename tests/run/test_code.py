"""A run carries its code, and edited code is a changed setting."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir, nullcontext
from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.support import ROOT, assert_equal, fork, main, run_script, snapshot, summary, weights
from trainlib.cli.replay import replay
from trainlib.recipe.code import digest_of, has_same_model

PROJECT = {
    "mine/__init__.py": """
import importlib, os, signal, torch
from pathlib import Path
from helper import SCALE
from .network import build_model
def build_data(path: str = "inputs.txt", extra: str = "plugin"):
    x = torch.randn(64, 4) * float(Path(path).read_text()) * importlib.import_module(extra).GAIN
    y = SCALE * x.sum(1, keepdim=True) + float(Path(__file__).with_name("bias.txt").read_text())
    return dict.fromkeys(["train", "val"], torch.utils.data.TensorDataset(x, y))
def compute_loss(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])
def on_step_after(progress):
    if progress.step == 5 and os.environ.get("STOP"):
        signal.raise_signal(signal.SIGTERM)
""",
    "mine/network.py": """
from torch import nn
def build_model():
    from parts.activation import Activation
    return nn.Sequential(nn.Linear(4, 8), Activation(), nn.Linear(8, 1))
""",
    "parts/activation.py": "from torch.nn import GELU as Activation",
    "helper.py": "SCALE = 1.0",
    "plugin.py": "GAIN = 1.0",
    "unused.py": "",
    "inputs.txt": "1",
    "mine/bias.txt": "0.5",
}
TRAIN = "--recipe mine --train.batch_size 16 --train.epochs 2 --optimizer.lr 0.05"
PREDICT = """
import json
NAME = json.dumps("y")
def predict(model, batch): return {json.loads(NAME): model(batch[0])}
"""


def write_project(folder):
    for name, text in PROJECT.items():
        (file := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def stop_midway(*options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(tl.Interrupted):
        patch.setenv("STOP", "1")
        main(TRAIN, *options)


def score(*options):
    return main("--mode eval", *options)["metrics"]


@pytest.fixture(autouse=True)
def project(fresh_start, monkeypatch):
    write_project("a")
    monkeypatch.chdir("a")


def test_the_folder_holds_the_script_and_the_modules_that_were_imported():
    main(TRAIN)
    stored = {name.as_posix(): text for name, text in snapshot("runs/mine/code").items()}
    assert stored.pop("train.py") == (ROOT / "train.py").read_bytes()
    imported = {k: v.encode() for k, v in PROJECT.items() if k.endswith(".py") and v}
    assert stored == imported


EDITS = [
    ("helper.py", "1.0", "1.0 * 1"),
    ("plugin.py", "1.0", "1.0 * 1"),
    ("parts/activation.py", "GELU", "Tanh"),
    ("mine/__init__.py", "mse_loss", "l1_loss"),
]


@pytest.mark.parametrize(("name", "old", "new"), EDITS)
def test_an_edit_stops_a_resume_and_gives_both_commands(name, old, new):
    stop_midway()
    edit(name, old, new)
    with pytest.raises(tl.UserError, match=f"(?s){name}.*--resume latest.*--resume never"):
        main(TRAIN, "--output_dir runs/mine")
    assert main(TRAIN, "--resume latest")["step"] == 8
    assert new in Path("runs/mine/code", name).read_text()
    assert Path("runs/mine/replaced/1/code", name).read_text() == PROJECT[name]


def test_a_finished_runs_result_is_not_given_for_edited_code():
    old = main(TRAIN)
    edit("helper.py", "1.0", "-2.0")
    with pytest.raises(tl.UserError, match="helper.py"):
        main(TRAIN, "--output_dir runs/mine")
    assert main(TRAIN)["metrics"] != old["metrics"] and summary("runs/mine") == old


def test_comments_layout_and_other_files_do_not_count():
    stop_midway()
    edit("helper.py", "SCALE = 1.0", '"""Words."""\r\n\r\nSCALE = (\r\n  1.00  # More.\r\n)')
    Path("unused.py").write_text("x = 1")
    assert main(TRAIN)["metrics"] == main(TRAIN, "--output_dir whole")["metrics"]
    assert digest_of(b"x = 1") != digest_of(b"x = 1.0") != digest_of(b"x = True")


def test_weights_are_scored_in_their_own_model_unless_the_recipe_is_named():
    best = main(TRAIN)["best"]["metrics"]
    edit("parts/activation.py", "GELU", "Tanh")
    assert score("--output_dir runs/mine") == best
    assert isinstance(tl.load_run("runs/mine")[1], torch.nn.GELU)
    assert score("--output_dir runs/mine --recipe mine") != best
    assert isinstance(tl.load_run("runs/mine", recipe="mine")[1], torch.nn.Tanh)
    assert json.loads(Path("runs/mine/eval-val.json").read_text())["metrics"] == best


def test_predict_can_be_added_after_the_training():
    main(TRAIN)
    Path("mine/__init__.py").write_text(PROJECT["mine/__init__.py"] + PREDICT)
    rows = Path(main("--mode predict --output_dir runs/mine")["file"]).read_text().splitlines()
    assert len(rows) == 64 and "y" in json.loads(rows[0])


@pytest.mark.parametrize(
    "added",
    [
        "SCALE = 2",
        "def on_eval_before(): pass",
        "torch.nn.GELU = 0",
        "import a as torch",
        "import patch",
        "@register\nclass Other: pass",
    ],
)
def test_what_is_added_and_may_reach_the_model_is_an_edit(added):
    old = PROJECT["mine/__init__.py"].encode()
    assert has_same_model(old, old + PREDICT.encode(), True)
    assert not has_same_model(old + b"def predict(): 1", old + b"def predict(): 2", False)
    assert not has_same_model(old, old + added.encode(), True)


def test_another_projects_folder_lends_neither_code_nor_data(capfd):
    best = main(TRAIN)["best"]["metrics"]
    write_project("../b")
    with chdir("../b"):
        edit("parts/activation.py", "GELU", "Tanh"), edit("inputs.txt", "1", "3")
        main(TRAIN)
        assert score("--output_dir ../a/runs/mine") == best
        assert score("--output_dir ../a/runs/mine --data.path inputs.txt") != best  # It is b's.
        replay(Path("../a/runs/mine"), step=8)
    assert json.loads(Path("../b/replays/mine-step-8/report.json").read_text())["logged_figures"][
        "exact"
    ]


def test_a_copy_of_the_folder_is_loaded_scored_and_replayed_once_its_project_is_gone():
    edit("mine/__init__.py", 'Path(__file__).with_name("bias.txt").read_text()', "0.5")
    script = Path(shutil.copy(ROOT / "train.py", "own.py")).absolute()
    statuses, output, _ = fork(in_folder, Path.cwd(), script, *TRAIN.split())
    assert statuses == [0], output
    shutil.copytree("runs/mine", "../received/run"), shutil.copy("inputs.txt", "../received")
    os.chdir("..")
    shutil.rmtree("a")
    with chdir("received"):
        before = snapshot("run")
        assert_equal(dict(tl.load_run("run").state_dict()), weights("run", "best"))
        replay(Path("run"), step=8)
        assert json.loads(Path("replays/run-step-8/report.json").read_text())["logged_figures"][
            "exact"
        ]
        assert snapshot("run") == before
        assert score("--output_dir run") == summary("run")["best"]["metrics"]
        edit("run/code/helper.py", "1.0", "2.0")
        with pytest.raises(tl.UserError, match="code/helper.py is missing or has been edited"):
            tl.load_run("run")


def in_folder(folder, script, *arguments):
    with chdir(folder):
        run_script(script, *arguments)


def test_settings_that_are_not_typed_come_from_the_run():
    best = main(TRAIN, "--seed 3 --output_dir run")["best"]["metrics"]
    assert score("--recipe mine --output_dir run") == best
    assert score("--recipe mine --output_dir run --data_seed 0") != best


def test_best_weights_of_an_earlier_launch_are_scored_in_that_launchs_model():
    stop_midway("--eval.goal max")
    edit("parts/activation.py", "GELU", "Tanh")
    edit("mine/__init__.py", "return torch.nn", "return 0.001 * torch.nn")
    record = main(TRAIN, "--eval.goal max --resume latest")
    assert (
        record["best"]["step"] == 4 and score("--output_dir runs/mine") == record["best"]["metrics"]
    )
    assert score("--output_dir runs/mine --eval.weights last") == record["metrics"]


def test_an_earlier_checkpoints_best_weights_are_scored_in_that_launchs_model():
    stop_midway("--checkpoint.keep 9")
    earlier = summary("runs/mine")["best"]
    edit("mine/__init__.py", "return torch.nn", "return 0.001 * torch.nn")
    assert main(TRAIN, "--checkpoint.keep 9 --resume latest")["best"]["step"] > earlier["step"]
    file = f"runs/mine/checkpoints/step-{earlier['step']:08d}/best.safetensors"
    assert score("--output_dir runs/mine --eval.weights", file) == earlier["metrics"]


def test_a_link_and_a_cloned_project_are_kept_and_a_renamed_config_names_no_recipe():
    Path("helper.py").rename("../shared.py"), Path("helper.py").symlink_to("../shared.py")
    Path("parts/setup.py").touch()
    for name in ("first", "second"):
        Path(f"{name}.yaml").write_text("recipe: mine\ntrain: {epochs: 1}")
    best = main("--config first.yaml")["best"]["metrics"]
    edit("helper.py", "1.0", "2.0"), edit("parts/activation.py", "GELU", "Tanh")
    assert score("--config second.yaml --output_dir runs/first") == best


def test_a_copied_project_uses_its_own_data_also_after_its_recipe_was_edited():
    best = main(TRAIN)["best"]["metrics"]
    shutil.copytree(".", "../copy")
    edit("inputs.txt", "1", "3")
    with chdir("../copy"):
        edit("mine/__init__.py", "mse_loss", "l1_loss")
        assert score("--output_dir runs/mine") == best


@pytest.mark.parametrize("has_repository", [False, True])
def test_of_a_file_that_git_ignores_only_the_digest_is_kept(has_repository):
    if has_repository:
        subprocess.run(["git", "init", "--quiet", ".."], check=True)
    Path(".." if has_repository else ".", ".gitignore").write_text("helper.py")
    Path("helper.py").write_text("SCALE, PASSWORD = 1.0, 'open sesame'")
    best = main(TRAIN)["best"]["metrics"]
    assert not any(b"open sesame" in content for content in snapshot("runs").values())
    assert Path("runs/mine/code/plugin.py").exists()
    edit("helper.py", "open sesame", "another")
    assert score("--output_dir runs/mine") == best
    with pytest.raises(tl.UserError, match="the code of helper.py"):
        main(TRAIN, "--output_dir runs/mine")


def test_a_project_that_git_ignores_as_a_whole_is_kept():
    subprocess.run(["git", "init", "--quiet", ".."], check=True)
    Path("../.gitignore").write_text("a/")
    main(TRAIN)
    assert Path("runs/mine/code/helper.py").exists()


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_module_that_was_edited_after_its_import_must_be_reloaded(
    has_trained, monkeypatch, request
):
    Path("helper.py").write_text("SCALE = 1.0\ndef unused(): return 1")
    monkeypatch.syspath_prepend(Path.cwd())
    sys.modules.pop("helper", None)  # That of an earlier test's run.
    helper = importlib.import_module("helper")
    request.addfinalizer(lambda: sys.modules.pop("helper"))
    if has_trained:
        main(TRAIN)
    edit("helper.py", *(("1.0", "-2.0") if has_trained else ("return 1", "return 22")))
    with pytest.raises(tl.UserError, match=r"importlib.reload\(helper\)"):
        main(TRAIN)
    importlib.reload(helper)
    assert main(TRAIN)["status"] == "finished"


@pytest.mark.parametrize("scale", ["1.0", "2.0"])
def test_a_file_dated_after_its_bytecode_counts_as_edited_only_if_it_is(
    scale, monkeypatch, request
):
    Path("helper.py").write_text("SCALE = 1.0")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    sys.modules.pop("helper", None)
    importlib.import_module("helper")
    request.addfinalizer(lambda: sys.modules.pop("helper"))
    edit("helper.py", "1.0", scale)
    os.utime("helper.py", (4e9, 4e9))
    with nullcontext() if scale == "1.0" else pytest.raises(tl.UserError, match="reload"):
        assert main(TRAIN)["status"] == "finished"


def test_a_long_chain_of_imports_is_followed():
    for number in range(400):
        Path(f"link{number}.py").write_text(f"def later():\n    import link{number + 1}")
    Path("helper.py").write_text("import link0\nSCALE = 1.0")
    main(TRAIN, "--train.max_steps 1")
    assert Path("runs/mine/code/link399.py").exists()
