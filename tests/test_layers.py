"""Imports run down the table of docs/architecture.md, and the slow ones wait until they must."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

import trainlib as tl
from tests.support import ROOT

FOR_RECIPES = ("trainlib.readers.", "trainlib.llm")
ROWS = [
    ["llm"],
    ["cli", "readers"],
    ["run"],
    ["recipe", "report"],
    ["loop"],
    ["optim", "checkpoint", "data"],
    ["distributed", "config"],
]
DEPTHS = {package: depth for depth, row in enumerate(ROWS) for package in row}
GROUND = {
    "arguments",
    "errors",
    "garbage",
    "internals",
    "intervals",
    "modules",
    "seeding",
    "text",
    "transfers",
    "updates",
}
ENTRY_POINTS = {"trainlib.__init__", "trainlib.__main__"}


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts)


def imports(source, module):
    """All that a module imports, at its top or in a function, by absolute name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{parent}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def wrong_imports(source, module):
    own = module.split(".")[1]
    for name in imports(source, module):
        top, other = [*name.split("."), None][:2]
        if top in ("recipes", "tests", "train"):
            yield name
        elif top == "trainlib" and other != own and other not in GROUND:
            # What is no package, such as `trainlib` itself or an old path, can lead anywhere.
            is_below = DEPTHS.get(other, -1) > DEPTHS.get(own, len(ROWS))
            if not is_below and (own != "cli" or other == "readers"):
                yield name


LIBRARY = {module_name(f): f.read_text() for f in (ROOT / "trainlib").rglob("*.py")}


def test_imports_run_down_the_layers():
    modules = LIBRARY.keys() - ENTRY_POINTS
    assert {module.split(".")[1] for module in modules} == {*DEPTHS, *GROUND}
    assert [(m, name) for m in modules for name in wrong_imports(LIBRARY[m], m)] == []


@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("trainlib.loop.step", "import trainlib.cli.new"),
        ("trainlib.loop.step", "def f():\n    from ..run import best"),
        ("trainlib.loop.step", "from trainlib import Run"),
        ("trainlib.loop.step", "import trainlib"),
        ("trainlib.loop.step", "import recipes.blank"),
        ("trainlib.data.loader", "from trainlib.optim import schedule"),
        ("trainlib.recipe.recipe", "from trainlib.readers import tables"),
        ("trainlib.cli.new", "from trainlib.readers.tables import read_table"),
        ("trainlib.errors", "from trainlib.config.schema import Config"),
    ],
)
def test_an_import_upwards_or_sideways_is_found(module, line):
    assert len(list(wrong_imports(f"{LIBRARY[module]}\n{line}", module))) == 1


def test_no_modules_import_each_other_in_a_circle():
    graph = {}
    for module, source in LIBRARY.items():
        names = set(imports(source, module))
        graph[module] = (names | {name.rpartition(".")[0] for name in names}) & LIBRARY.keys()
    assert "trainlib.loop.step" in graph["trainlib.loop.epoch"]
    TopologicalSorter(graph).prepare()  # A circle raises.


def imported_by(*modules):
    """These modules of the library, and all that they import in turn."""
    found = list(modules)
    for module in found:
        names = set(imports(LIBRARY[module], module))
        names |= {name.rpartition(".")[0] for name in names}
        found += names & LIBRARY.keys() - set(found)
    return set(found)


KERNEL = imported_by(
    "trainlib.optim.build",
    "trainlib.optim.schedule",
    "trainlib.loop.epoch",
    "trainlib.checkpoint.state",
)


def test_the_kernel_imports_none_of_the_other_helpers():
    others = {
        *("checkpoint.checkpointer", "checkpoint.weight_files", "checkpoint.weights"),
        *("data.build", "data.loader", "data.streaming"),
        *("distributed.accelerator", "distributed.fsdp_setup", "distributed.launcher"),
        *("loop.evaluation", "loop.joint_loss", "loop.model_state", "loop.prepare"),
        *("optim.ema", "modules", "config.schema"),
    }
    modules = {f"trainlib.{name}" for name in others}
    assert modules <= LIBRARY.keys() and modules.isdisjoint(KERNEL)
    assert "trainlib.loop.step" in KERNEL


def test_the_kernel_uses_no_context_variable_and_no_mock():
    used = {name for module in KERNEL for name in imports(LIBRARY[module], module)}
    assert not [name for name in used if name.startswith(("contextvars", "unittest"))]


def test_recipes_and_examples_use_only_public_names():
    public = {"trainlib", *(f"trainlib.{name}" for name in tl.__all__)}
    for file in [*(ROOT / "recipes").rglob("*.py"), *(ROOT / "examples").glob("*.py")]:
        # Under another name, so that only an absolute import of `recipes` counts as one.
        names = imports(file.read_text(), f"own.{module_name(file)}")
        ours = {name for name in names if name.startswith(("trainlib", "recipes"))}
        assert {name for name in ours if not name.startswith(FOR_RECIPES)} <= public, file


def loaded_after(code):
    report = "print(*{'torch', 'datasets', 'matplotlib', 'trainlib.cli'} & set(sys.modules))"
    command = [sys.executable, "-c", f"import sys, trainlib\n{code}\n{report}"]
    return set(subprocess.check_output(command, text=True, cwd=ROOT).split())


def test_importing_trainlib_does_not_wait_for_torch():
    assert loaded_after("") == set()


def test_no_public_name_loads_datasets_matplotlib_or_the_command():
    assert loaded_after("from trainlib import *") == {"torch"}


SIDE_EFFECTS = """
import gc, os, signal, sys, threading
import accelerate, torch
from torch.optim import optimizer
def state():
    hooks = optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks
    return repr([sys.meta_path, sys.path, os.environ, signal.getsignal(signal.SIGTERM), hooks,
                 threading.active_count(), gc.get_freeze_count(), torch.initial_seed()])
del torch.cpu._is_avx512_bf16_supported  # No import calls it.
at_fork, register = [], os.register_at_fork
def register_at_fork(**hooks):
    at_fork.append(sys._getframe(1).f_globals["__name__"]), register(**hooks)
os.register_at_fork = register_at_fork
before = state()
from trainlib import (
    build_optimizer, build_scheduler, train_one_epoch, save_state, load_state, build_loader,
    resumable, evaluate, should_stop,
)
assert state() == before and not [name for name in at_fork if name.startswith("trainlib")]
"""


def test_importing_helpers_changes_nothing_and_needs_no_private_part_of_another_subject():
    subprocess.run([sys.executable, "-c", SIDE_EFFECTS], check=True, cwd=ROOT)
