"""`--recipe __main__`: the caller's own functions, as in a notebook."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import nbformat
import pytest
import torch
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient
from safetensors.torch import load_file

import trainlib as tl
from tests.support import ROOT, assert_equal, assert_same_run, main, summary, weights

DATA = """
import dataclasses, enum, functools, re, signal, time, types
from random import random
from torch.utils.data import random_split
import numpy as np, torch
X = torch.linspace(-1, 1, 64).view(32, 2)
OFFSETS = np.zeros(3)
STOP = types.ModuleType("stop")  # A module counts by its name, so to set this is no edit.
"""
CODE = """
WIDTH = 4
class Kind(enum.Enum):
    SOFT = 1
@dataclasses.dataclass
class Options:
    gain: float = 1.0
    tags: frozenset = frozenset({"a", "b", "c"})
options = Options()
class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(2, WIDTH), torch.nn.Linear(WIDTH, 1))
    @property
    def scale(self): return 1.0 * Kind.SOFT.value
    @staticmethod
    def squash(x): return x.tanh()
@functools.cache
def power(): return 2
@torch.no_grad()
def target(x, shift=0.0): return x.sum(dim=1, keepdim=True) + shift + float(OFFSETS[0])
class Same(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient)
def times(factor): return lambda x: factor * Same.apply(x)
weigh = times(3)
NAMES = re.compile("train|val"), {"a": 1}.keys(), torch.tanh
def build_data(): return dict.fromkeys(NAMES[0].findall("train val"), random_split(X, [32])[0])
def build_model(): return Net()
def compute_loss(model, x):
    error = model.scale * model.squash(model(x)) - target(x) + 0 * random()
    return weigh(options.gain * error.abs().pow(power()).mean())
def on_step_after(progress):
    if progress.step == 5 and getattr(STOP, "now", False):
        signal.raise_signal(signal.SIGINT)
"""
TRAIN = "--recipe __main__ --train.batch_size 8 --train.epochs 3 --optimizer.lr 0.05"


@pytest.fixture
def restart(monkeypatch):
    """Returns a function that gives the process a new `__main__`, and runs cells in it."""

    def restart(*cells):
        monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
        return run(*cells)

    return restart


def run(*cells):
    notebook = sys.modules["__main__"]
    for cell in cells:
        exec(cell, vars(notebook))
    return notebook


def stop_midway():
    run("STOP.now = True")
    with pytest.raises(tl.Interrupted):
        main(TRAIN)
    run("STOP.now = False")


def folder_of(result):
    return Path(result["folder"]).name


def test_cells_that_run_again_unedited_resume_whatever_else_the_notebook_holds(restart, capsys):
    restart(DATA, CODE)
    main(TRAIN, "--output_dir whole")
    stop_midway()
    assert "train.main(['--recipe', '__main__'," in capsys.readouterr().out
    documented = CODE.replace("def build_model():", '\n\ndef build_model():\n    "Words."\n   ')
    others = "predict = torch.nn.Linear(1, 1); export = 'a.pt'; In = ['cell']; result = X + 1"
    restart(DATA, documented, others, "def on_click(): eval('1')")
    assert folder_of(main(TRAIN)) == "__main__"
    assert "Resuming at step 5" in capsys.readouterr().out
    assert_same_run("runs/__main__", "whole")


EDITS = [
    ("WIDTH = 4", "WIDTH = 5", "WIDTH"),
    ("SOFT = 1", "SOFT = 2", "Kind"),
    ("Options()", "Options(2.0)", "options"),
    ("return 1.0 *", "return 2.0 *", "Net"),
    ("x.tanh()", "x.sin()", "Net"),
    ("return 2\n", "return 1\n", "power"),
    ("shift=0.0", "shift=1.0", "target"),
    ("dim=1,", "axis=1,", "target"),
    ("train|val", "val|train", "NAMES"),
    ('{"a": 1}', '{"b": 1}', "NAMES"),
    ("torch.tanh", "torch.sin", "NAMES"),
    ("times(3)", "times(4)", "weigh"),
    ("WIDTH = 4", "WIDTH = 4; OFFSETS[0] = 1", "OFFSETS"),
    ("WIDTH = 4", "WIDTH = 4; X[17] = 0", "X"),
    ("WIDTH = 4", "WIDTH = 4; X.requires_grad_()", "X"),
]


def test_an_edit_of_anything_that_the_functions_use_is_named_and_starts_a_new_run(restart):
    restart(DATA, CODE)
    stop_midway()
    for old, new, name in EDITS:
        assert old in CODE
        run(DATA, CODE.replace(old, new))
        with pytest.raises(tl.UserError, match=f"the code of __main__:{name}(?!\\w|, _)"):
            main(TRAIN, "--output_dir runs/__main__")
    run(DATA, CODE, "def on_epoch_before(): pass")
    assert folder_of(main(TRAIN)) == "__main__-2"
    run("WIDTH = 7")
    assert len(weights(main(TRAIN)["folder"])["0.weight"]) == 7


def test_a_class_that_a_setting_names_is_part_of_the_recipe(restart):
    command = TRAIN, "--optimizer.type __main__.Mine --output_dir run"
    restart(DATA, CODE, "class Mine(torch.optim.SGD): pass")
    main(*command)
    run("class Mine(torch.optim.Adam): pass")
    with pytest.raises(tl.UserError, match="the code of __main__:Mine"):
        main(*command)


def test_a_model_in_a_variable_resumes_but_begins_no_second_run_trained(restart):
    cell = "net = Net()\ndef build_model(): return net"
    restart(DATA, CODE, cell)
    stop_midway()
    assert folder_of(main(TRAIN)) == "__main__"
    with pytest.raises(tl.UserError, match="changed the weights in net"):
        main(TRAIN)
    run(cell)
    assert folder_of(main(TRAIN)) == "__main__-2"


def test_load_run_needs_only_the_model_as_it_was(restart):
    restart(DATA, CODE)
    main(TRAIN, "--output_dir run")
    run("X = X + 1")
    assert_equal(dict(tl.load_run("run").state_dict()), load_file("run/best.safetensors"))
    with pytest.raises(tl.UserError, match="missing or differ: X"):
        main("--mode eval --output_dir run")


def test_a_frozen_part_in_a_variable_serves_many_runs(restart):
    cell = "base = torch.nn.BatchNorm1d(2).requires_grad_(False)"
    restart(DATA, CODE, cell, "def build_model():\n    net = Net().insert(0, base)\n    return net")
    assert [folder_of(main(TRAIN)) for _ in range(2)] == ["__main__", "__main__-2"]


def test_another_loss_can_score_a_run_if_it_is_named(restart, capsys):
    restart(DATA, CODE)
    loss = main(TRAIN, "--output_dir run")["best"]["metrics"]["val/loss"]
    run("weigh = times(6)")
    scored = main("--mode eval --output_dir run --recipe __main__")
    assert scored["metrics"]["val/loss"] == pytest.approx(2 * loss)
    assert "another version of the code of __main__:weigh" in capsys.readouterr().out


HOOK = """
steps, knobs = [], {"gain": 1.0}
def on_step_before(progress):
    steps.append(progress.step)
    if progress.step == 2:
        options.gain = knobs["gain"] = 0.5
"""


@pytest.mark.parametrize("restarts", [False, True])
def test_what_hooks_change_is_restored_and_is_no_edit(restart, restarts):
    restart(DATA, CODE, HOOK)
    main(TRAIN, "--output_dir whole")
    notebook = restart(DATA, CODE, HOOK)
    stop_midway()
    if restarts:
        notebook = restart(DATA, CODE, HOOK)
    assert folder_of(main(TRAIN)) == "__main__"
    assert notebook.steps == list(range(12))
    assert_same_run("runs/__main__", "whole")


def test_a_variable_that_a_hook_assigns_is_restored_once_its_cell_has_run_again(restart):
    hook = "count = 0\ndef on_step_before():\n    global count\n    count += 1"
    restart(DATA, CODE, hook)
    stop_midway()
    with pytest.raises(tl.UserError, match="the code of __main__:count"):
        main(TRAIN, "--output_dir runs/__main__")
    notebook = run(hook)
    assert folder_of(main(TRAIN)) == "__main__" and notebook.count == 12


def test_variables_that_no_function_uses_are_not_saved(restart):
    restart(DATA, CODE, "unused = np.random.default_rng(0)\nimport os\nos.unused = unused")
    run("def on_step_before(): os.unused.random()")
    try:
        stop_midway()
    finally:
        run("del os.unused")
    files = Path("runs/__main__/checkpoints").rglob("*.*")
    assert not any(b'"unused"' in file.read_bytes().replace(b"\\", b"") for file in files)


def test_a_run_is_scored_and_loaded_only_with_its_own_functions_unless_others_are_named(restart):
    restart(DATA, CODE)
    best = main(TRAIN, "--output_dir run")["best"]["metrics"]
    restart(DATA, CODE, "del on_step_after\ndef predict(model, x): return {'y': model(x)}")
    assert main("--mode eval --output_dir run")["metrics"] == best
    assert len(Path(main("--mode predict --output_dir run")["file"]).read_text().split("\n")) == 33
    assert_equal(dict(tl.load_run("run").state_dict()), load_file("run/best.safetensors"))
    run(CODE.replace("x.tanh()", "x.sin()"))
    with pytest.raises(tl.UserError, match="missing or differ: Net. .*--recipe"):
        tl.load_run("run")
    assert tl.load_run("run", recipe="__main__").squash(torch.tensor(2.0)).item() < 0.91
    restart()
    with pytest.raises(tl.UserError, match="missing or differ: build_data, build_model"):
        main("--mode eval --output_dir run")
    Path("moved.py").write_text(DATA + CODE)
    assert main("--mode eval --output_dir run --recipe moved.py")["metrics"] == best


def test_eval_finds_the_run_that_has_the_present_functions(restart):
    restart(DATA, CODE)
    best = main(TRAIN)["best"]["metrics"]
    run("weigh = times(5)")
    main(TRAIN)
    run(CODE)
    assert main(TRAIN, "--mode eval")["metrics"] == best


def test_a_module_of_the_project_that_the_functions_use_is_kept(restart, monkeypatch, request):
    Path("my_parts.py").write_text("def weigh(x): return x")
    monkeypatch.syspath_prepend(Path.cwd())
    request.addfinalizer(lambda: sys.modules.pop("my_parts"))
    restart(DATA, CODE, "from my_parts import weigh")
    main(TRAIN, "--output_dir run")
    assert Path("run/code/my_parts.py").is_file()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([], "no build_model. Run that cell first"),
        ([DATA, CODE, "def build_model(): return globals()['Net']()"], "build_model uses globals"),
        ([DATA, CODE, "def build_optimizer(model): pass"], "build_optimizer is never called"),
    ],
)
def test_a_mistake_is_named(restart, cells, message):
    restart(*cells)
    with pytest.raises(tl.UserError, match=message):
        main(TRAIN)


def screen_of(text):
    """The lines that a notebook shows, where a carriage return overwrites its line."""
    return [line.rpartition("\r")[2].rstrip() for line in text.split("\n")]


@pytest.mark.slow
def test_a_real_kernel_saves_at_an_interrupt_and_lives_on_and_resumes(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    manager, client = start_new_kernel(startup_timeout=240)

    def execute(cell):
        texts, errors = [], []

        def receive(message):
            texts.append(message["content"].get("text", ""))
            errors.extend(message["content"].get("traceback", []))
            if "waiting" in texts[-1]:
                manager.interrupt_kernel()

        client.execute_interactive(cell, output_hook=receive, timeout=240, allow_stdin=False)
        return "".join(texts), "".join(errors)

    # The hook returns once the interrupt has come, which replaces the handler.
    wait = """def on_step_after(progress):
        if progress.step == 5 and STOP.times:
            handler = signal.getsignal(signal.SIGINT)
            print("waiting", flush=True)
            while signal.getsignal(signal.SIGINT) == handler: time.sleep(0.01)
            if STOP.times == 2:
                print("waiting again", flush=True)
                time.sleep(200)"""
    call = f"train.main({TRAIN.split()});"
    try:
        assert execute(f"import train\n{DATA}{CODE}{wait}\nSTOP.times = 1") == ("", "")
        shown, error = execute(call)
        assert "Stopped by SIGINT at step 5" in shown
        assert error == "trainlib.errors.Interrupted: SIGINT\n"
        shown, error = execute(f"{CODE}{wait}\n{call}")
        assert not error and "Resuming at step 5" in shown and "%|" in shown
        lines = screen_of(shown)
        first = lines.index("   epoch      step  train/loss  val/loss")
        assert [line.split()[1] for line in lines[first + 1 : first + 3]] == ["8", "12"]
        assert "KeyboardInterrupt" in execute(f"STOP.times = 2\n{call}")[1]
        assert execute("print(WIDTH)") == ("4\n", "")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert summary("runs/__main__")["status"] == "finished"


@pytest.mark.slow
def test_the_example_notebook_learns(monkeypatch):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    Path("examples").mkdir()
    Path("train.py").write_bytes((ROOT / "train.py").read_bytes())
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    NotebookClient(notebook, timeout=240, startup_timeout=240).execute(cwd="examples")
    # A kernel may send one printed line in several pieces.
    printed = "".join(output.text for output in notebook.cells[-1].outputs)
    predicted, true = map(float, re.findall(r"\d\.\d+", printed))
    assert predicted == pytest.approx(true, abs=0.3)


SCRIPT = """
import sys, torch
import trainlib as tl
calls = 0
def build_data(): return {"train": torch.ones(4, 1), "val": torch.ones(4, 1)}
def build_model(): return torch.nn.Linear(1, 1)
def compute_loss(model, x): return model(x).square().mean() + 0 * calls
if __name__ == "__main__":
    import train
    for calls in range(2):  # A script's code is its file, whatever its variables hold.
        train.main(["--recipe", "__main__", "--output_dir", "run"])
    tl.load_run("run")
    print("ran")
"""


@pytest.mark.slow
def test_a_script_that_is_its_own_recipe_is_stored_and_loads_without_running_again(capsys):
    Path("own.py").write_text(SCRIPT)
    Path("train.py").write_text((ROOT / "train.py").read_text())
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, "own.py"], env=environment, text=True)
    assert output.splitlines().count("ran") == 1
    Path("own.py").unlink()
    assert_equal(dict(tl.load_run("run").state_dict()), load_file("run/best.safetensors"))
    assert main("--mode eval --output_dir run")["metrics"] == summary("run")["best"]["metrics"]
    assert "ran" not in capsys.readouterr().out.splitlines()
