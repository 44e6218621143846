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
