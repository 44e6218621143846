"""Import a recipe from a file, a folder or a module's name."""

import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from trainlib.arguments import parameters
from trainlib.errors import UserError, did_you_mean
from trainlib.modules import SourceLoader, redirect, redirects

_PACKAGE = Path(__file__).parent.parent
# A wheel carries train.py and the recipes in templates/. In a clone they are one level up.
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent

RECIPE, SCRIPT = "#recipe", "#script"  # These stand beside the names of modules.

# What importing recipes has done to this process.
_recipe_names: set[str] = set()
_recipe_folders: set[Path] = set()
_path_entries: list[str] = []  # Those that were added to sys.path.
_left_by_runs: dict[str, ModuleType] = {}  # Those that `importing_afresh` has seen come.


def find_recipe(recipe: str, folder: Path) -> Path | None:
    """The file to import for a recipe's path, as seen from that folder."""
    path = folder / Path(recipe).expanduser()
    files = (path / "__init__.py", path, path.parent / f"{path.name}.py")
    return next((file for file in files if file.suffix == ".py" and file.is_file()), None)


def _is_part_of_a_package(file: Path) -> bool:
    """Whether it lies in a package and imports from it, as in `from .network import Net`."""
    if file.name == "__init__.py" or not (file.parent / "__init__.py").is_file():
        return False
    return file.is_file() and bool(re.search(rb"^from \.", file.read_bytes(), re.MULTILINE))


def import_recipe(recipe: str, folders: list[Path]) -> tuple[ModuleType, Path | None]:
    """The module, and its path. A relative one is tried from here, and then from `folders`."""
    if stored := redirects().get(RECIPE):  # The name of a run's own.
        _recipe_names.update(redirects())
        return importlib.import_module(stored), None
    for folder in (Path(), *folders):
        if file := find_recipe(recipe, folder):
            return _import_file(file.resolve()), folder / Path(recipe).expanduser()
    if all(part.isidentifier() for part in recipe.split(".")) and not recipe.endswith(".py"):
        _recipe_names.add(recipe)
        try:
            return importlib.import_module(recipe), None
        except ModuleNotFoundError as error:
            if not f"{recipe}.".startswith(f"{error.name}."):
                raise  # The recipe is there, and one of its own imports has failed.
    if Path(recipe).is_dir():
        raise UserError(f"The recipe folder {recipe} has no __init__.py.")
    beside = sorted(Path(recipe).parent.glob("[!._]*"))
    others = [str(p) for p in beside if p.suffix == ".py" or (p / "__init__.py").is_file()]
    hint = did_you_mean(recipe, others) if others else ""
    raise UserError(f"The recipe {recipe} does not exist. {hint}".strip())


def _import_file(file: Path) -> ModuleType:
    if _is_part_of_a_package(file):
        package = _import_file(file.with_name("__init__.py"))
        return _execute(f"{package.__name__}.{file.stem}", file)
    # Under its own name, with its folder on the path: so it can import its neighbours, and loader
    # workers that are spawned can import it. A name that is taken gets another.
    location = file.parent if file.name == "__init__.py" else file.with_suffix("")
    if str(location.parent) not in sys.path:
        sys.path.append(entry := str(location.parent))
        _path_entries.append(entry)
    name = location.name
    taken = name.isidentifier() and (name in sys.modules or importlib.util.find_spec(name))
    origin = getattr(sys.modules.get(name), "__file__", None) or getattr(taken, "origin", None)
    if "." in name or (taken and (origin is None or Path(origin).resolve() != file)):
        name = f"recipe_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
        redirect(redirects() | {name: [str(file), str(file)]})
    _recipe_names.add(name)
    _recipe_folders.add(location.parent)
    return _execute(name, file)


def _execute(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file, loader=SourceLoader(name, str(file)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def importing_afresh() -> Iterator[None]:
    """Inside, a recipe and the modules beside it are read anew, unless the caller imported them.

    Those of earlier runs may have been edited, may hold state, or may be another project's of the
    same name. They come back afterwards, since a model may still import from them.
    """
    left = [name for name, module in _left_by_runs.items() if sys.modules.get(name) is module]
    hidden = {name: sys.modules.pop(name) for name in left}
    _left_by_runs.clear()
    # By identity, since the caller may have added the same folder too.
    ours = set(map(id, _path_entries))
    hidden_entries = [entry for entry in sys.path if id(entry) in ours]
    sys.path[:] = [entry for entry in sys.path if id(entry) not in ours]
    callers, redirected = dict(sys.modules), redirects()
    try:
        yield
    finally:
        redirect(redirected)
        brought = _brought_by_recipes(sys.modules.keys() - callers.keys())
        _left_by_runs.update(hidden | {name: sys.modules[name] for name in brought})
        sys.modules.update({name: hidden[name] for name in hidden.keys() - sys.modules.keys()})
        sys.modules.update({name: callers[name] for name in _recipe_names & callers.keys()})
        sys.path += [entry for entry in hidden_entries if entry not in sys.path]


def use_modules(modules: dict[str, Any], folders: list[Path]) -> None:
    """Inside `importing_afresh`, import these `redirects`, whatever the caller has imported.

    Any other module is also looked for in the `folders`.
    """
    redirect(modules)
    _recipe_names.update(modules)
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in modules}
    loaded = {name: file for name, file in files.items() if file}
    if any(modules[name] != [file, file] for name, file in loaded.items()):
        for name in loaded:
            del sys.modules[name]
    sys.modules.pop(modules.get(RECIPE, ""), None)
    for entry in map(str, folders):
        if entry not in sys.path:
            sys.path.append(entry)
            _path_entries.append(entry)


def _brought_by_recipes(names: set[str]) -> list[str]:
    """Of these modules, the recipes, those that lie beside one, and the parts of both."""

    def is_beside_a_recipe(name: str) -> bool:
        own = getattr(sys.modules[name], "__dict__", {})
        places = [*own.get("__path__", ())] or [own.get("__file__") or "/"]
        is_source = Path(places[0]).suffix in (".py", "")
        return is_source and Path(places[0]).parent.resolve() in _recipe_folders

    neighbours = {name for name in names if "." not in name and is_beside_a_recipe(name)}
    prefixes = tuple(f"{name}." for name in neighbours | _recipe_names)
    return [name for name in names if f"{name}.".startswith(prefixes)]


def own_function(owner: Any, name: str) -> Any:
    """A helper that the recipe has imported from trainlib is not its own function of that name."""
    function = getattr(owner, name, None)
    is_ours = (getattr(function, "__module__", None) or "").startswith("trainlib.")
    return function if callable(function) and not is_ours else None


def asks_for(recipe: ModuleType, function: str, *names: str) -> bool:
    """Return whether a function of the recipe has a parameter with one of these names."""
    own = own_function(recipe, function)
    return own is not None and not parameters(own)[0].keys().isdisjoint(names)
