"""Import a recipe from a file, a folder or a module's name."""

import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from trainlib.arguments import parameters
from trainlib.errors import UserError, did_you_mean
from trainlib.modules import Redirects, SourceLoader, redirect, redirects

_PACKAGE = Path(__file__).parent.parent
# A wheel carries train.py and the recipes in templates/. In a clone they are one level up.
TEMPLATES = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent

# The keys of the recipe and the script in mappings by module name. No module can be named so.
RECIPE = "#recipe"
SCRIPT = "#script"
NOTEBOOK = "__main__"  # The recipe that consists of the caller's own functions.

# The template's modules. A recipe's own of the same name, which lies beside it, wins over them.
_OUR_MODULES = ("train", "recipes", "examples")

# What importing recipes has done to this process, so that `hiding_earlier_recipes` can hide it.
_recipe_names: set[str] = set()
_recipe_folders: set[Path] = set()
_added_to_path: list[str] = []
_displaced: set[str] = set()  # Those of `_OUR_MODULES` that now lead to a recipe's own.
_modules_of_earlier_runs: dict[str, ModuleType] = {}


def find_recipe(recipe: str, folder: Path) -> Path | None:
    """Return the file to import for a recipe's path, which is relative to `folder`."""
    path = folder / Path(recipe).expanduser()
    for file in (path / "__init__.py", path, path.parent / f"{path.name}.py"):
        if file.suffix == ".py" and file.is_file():
            return file
    return None


def import_recipe(recipe: str, folders: list[Path]) -> tuple[ModuleType, Path | None]:
    """Import a recipe, and return it with its path, which is None if it was imported by name.

    A relative path is tried from the current folder, and then from each of `folders`.
    """
    if RECIPE in redirects():  # A stored run's own recipe takes the place of the named one.
        _recipe_names.update(redirects())
        return importlib.import_module(redirects()[RECIPE]), None
    if recipe == NOTEBOOK:
        return sys.modules[NOTEBOOK], None
    for folder in (Path(), *folders):
        file = find_recipe(recipe, folder)
        if file:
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
    siblings = sorted(Path(recipe).parent.glob("[!._]*"))
    others = [str(p) for p in siblings if p.suffix == ".py" or (p / "__init__.py").is_file()]
    hint = did_you_mean(recipe, others) if others else ""
    raise UserError(f"The recipe {recipe} does not exist. {hint}".strip())


def _import_file(file: Path) -> ModuleType:
    """Import a file under its own name, or under a unique one if that name cannot be used.

    Its folder is added to `sys.path`, so that it can import its neighbours, and so that spawned
    loader workers can import it.
    """
    if _needs_its_package(file):
        package = _import_file(file.with_name("__init__.py"))
        return _execute(f"{package.__name__}.{file.stem}", file)
    location = file.parent if file.name == "__init__.py" else file.with_suffix("")
    name = location.name
    is_taken = "." in name or _names_another_module(name, file)
    _prefer_modules_in(location.parent)
    _add_to_path(location.parent)
    if is_taken:
        name = f"recipe_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
        redirect(redirects() | {name: [str(file), str(file)]})
    _recipe_names.add(name)
    _recipe_folders.add(location.parent)
    return _execute(name, file)


def _prefer_modules_in(folder: Path) -> None:
    """Import the folder's train.py, recipes and examples from now on, in place of ours."""
    for top_level in _OUR_MODULES:
        # Python merges the folders of one name that have no __init__.py, so each file counts.
        inside = [f"{top_level}/{path.stem}" for path in (folder / top_level).glob("[!_]*")]
        for path in [top_level] if find_recipe(top_level, folder) else inside:
            name = path.replace("/", ".")
            file = find_recipe(path, folder)
            if file and _displace_ours(name, file):
                redirect(redirects() | {name: [str(file), str(file)]})


def _displace_ours(name: str, file: Path) -> bool:
    """Unload the module of ours that has this file's name, and return whether there is one."""
    top_level = name.partition(".")[0]
    with suppress(ImportError):  # There is no such package.
        if top_level in _OUR_MODULES and _names_another_module(name, file.resolve()):
            _unload({top_level})
            _displaced.add(top_level)
            return True
    return False


def _unload(packages: Container[str]) -> None:
    """Remove these top-level modules, and all their parts, from `sys.modules`."""
    for name in list(sys.modules):
        if name.partition(".")[0] in packages:
            _recipe_names.add(name)  # So that the caller gets its own back.
            del sys.modules[name]


def _needs_its_package(file: Path) -> bool:
    """Return whether a file lies in a package and imports from it, as in `from .net import Net`."""
    if file.name == "__init__.py" or not file.with_name("__init__.py").is_file():
        return False
    return bool(re.search(rb"^from \.", file.read_bytes(), re.MULTILINE))


def _names_another_module(name: str, file: Path) -> bool:
    """Return whether `import name` would give something else than this file."""
    if not name.replace(".", "").isidentifier():
        return False
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        spec = importlib.util.find_spec(name)
        if spec is None:
            return False
        origin = spec.origin
    return origin is None or Path(origin).resolve() != file


def _add_to_path(folder: Path) -> None:
    entry = str(folder)
    if entry not in sys.path:
        sys.path.append(entry)
        _added_to_path.append(entry)


def _execute(name: str, file: Path) -> ModuleType:
    """Run a file as the module `name`, also if that has been imported before."""
    loader = SourceLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


@contextmanager
def hiding_earlier_recipes() -> Iterator[None]:
    """Hide the recipes of earlier runs in this process, and the modules beside them, for a block.

    They may have been edited, may hold state, or may be another project's of the same name. They
    come back afterwards, since a model may still import from them. Modules that the caller has
    imported itself are not hidden.
    """
    hidden_modules = {}
    for name, module in _modules_of_earlier_runs.items():
        if sys.modules.get(name) is module:
            hidden_modules[name] = sys.modules.pop(name)
    _modules_of_earlier_runs.clear()

    # By identity, since the caller may have added the same folder too.
    added = set(map(id, _added_to_path))
    hidden_entries = [entry for entry in sys.path if id(entry) in added]
    sys.path[:] = [entry for entry in sys.path if id(entry) not in added]

    callers_modules = dict(sys.modules)
    callers_redirects = redirects()
    try:
        yield
    finally:
        _unload(_displaced)  # Or the caller's next `import train` would get the recipe's.
        _displaced.clear()
        redirect(callers_redirects)
        _modules_of_earlier_runs.update(hidden_modules)
        for name in _select_recipe_modules(sys.modules.keys() - callers_modules.keys()):
            _modules_of_earlier_runs[name] = sys.modules[name]
        for name, module in hidden_modules.items():
            sys.modules.setdefault(name, module)
        for name in _recipe_names & callers_modules.keys():  # A recipe has replaced these.
            sys.modules[name] = callers_modules[name]
        sys.path += [entry for entry in hidden_entries if entry not in sys.path]


def use_modules(modules: Redirects, folders: list[Path]) -> None:
    """Import a stored run's modules from now on. Call it inside `hiding_earlier_recipes`.

    Args:
        modules: They take the place of the caller's modules of the same names.
        folders: Where else any other module is looked for.
    """
    for name in sorted(modules.keys() - {RECIPE}):
        _displace_ours(name, Path(modules[name][1]))
    redirect(modules)
    _recipe_names.update(modules)
    loaded_files = {}
    for name in modules:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file:
            loaded_files[name] = file
    # They may refer to each other, so if one comes from another source, all are imported again.
    if any(modules[name] != [file, file] for name, file in loaded_files.items()):
        for name in loaded_files:
            del sys.modules[name]
    sys.modules.pop(modules.get(RECIPE, ""), None)
    for folder in folders:
        _add_to_path(folder)


def _select_recipe_modules(names: set[str]) -> list[str]:
    """Return those of these modules that are a recipe, lie beside one, or are part of either."""
    neighbours = {name for name in names if "." not in name and _is_beside_a_recipe(name)}
    prefixes = tuple(f"{name}." for name in neighbours | _recipe_names)
    return [name for name in names if f"{name}.".startswith(prefixes)]


def _is_beside_a_recipe(name: str) -> bool:
    """Return whether an imported module is a .py file or a package in a recipe's folder."""
    namespace = getattr(sys.modules[name], "__dict__", {})  # `getattr` could load a lazy module.
    locations = list(namespace.get("__path__", ())) or [namespace.get("__file__") or "/"]
    location = Path(locations[0])
    return location.suffix in (".py", "") and location.parent.resolve() in _recipe_folders


def is_from_trainlib(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("trainlib.")


def own_function(owner: object, name: str) -> Callable[..., Any] | None:
    """Return a recipe's or a class's function of that name, unless it is imported from trainlib."""
    function = getattr(owner, name, None)
    return function if callable(function) and not is_from_trainlib(function) else None


def asks_for(recipe: ModuleType, function: str, *names: str) -> bool:
    """Return whether a function of the recipe has a parameter with one of these names."""
    own = own_function(recipe, function)
    return own is not None and not parameters(own)[0].keys().isdisjoint(names)
