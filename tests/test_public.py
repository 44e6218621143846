"""What programs are written against. A line of public.txt may gain an optional keyword, no more."""

import ast
import inspect
from graphlib import TopologicalSorter

import trainlib as tl
from tests.support import ROOT


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature(bare))
    return text.replace(repr(tl.train_step), "train_step")


def signatures():
    for name in sorted(tl.__all__):
        thing = getattr(tl, name)
        if name == "Config":  # docs/config.md pins its keys.
            continue
        yield name + (signature(thing) if not name.endswith("Error") else "")
        for title, member in vars(thing).items() if isinstance(thing, type) else ():
            if not title.startswith("_") and (callable(member) or isinstance(member, property)):
                yield f"{name}.{title}" + (signature(member) if callable(member) else "")


def test_the_public_signatures_are_those_on_record():
    assert list(signatures()) == (ROOT / "tests/public.txt").read_text().splitlines()


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
            yield node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_one_way():
    files = (ROOT / "trainlib").rglob("*.py")
    graph = {".".join(f.relative_to(ROOT).with_suffix("").parts): set(imports(f)) for f in files}
    order = list(TopologicalSorter(graph).static_order())  # A cycle raises.
    assert order.index("trainlib.errors") < order.index("trainlib.step")
    assert not any(name.startswith("recipes") for name in order)


def test_recipes_and_examples_use_only_public_names():
    public = {"trainlib", *(f"trainlib.{name}" for name in tl.__all__)}
    for file in [*(ROOT / "recipes").rglob("*.py"), *(ROOT / "examples").glob("*.py")]:
        assert {n for n in imports(file) if n.startswith(("trainlib", "recipes"))} <= public, file
