"""Import a recipe from a file, a folder or a module's name."""

import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from trainlib.errors import UserError, did_you_mean


def import_recipe(recipe: str, folders: list[Path]) -> tuple[ModuleType, Path | None]:
    """The module, and its path. A relative one is tried from here, and then from `folders`."""
    for folder in (Path(), *folders):
        path = folder / Path(recipe).expanduser()
        for file in (path / "__init__.py", path, path.parent / f"{path.name}.py"):
            if file.suffix == ".py" and file.is_file():
                return _import_file(file.resolve()), path
    if all(part.isidentifier() for part in recipe.split(".")) and not recipe.endswith(".py"):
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
    # Under its own name, with its folder on the path: so it can import its neighbours, and loader
    # workers that are spawned can import it. A name that is taken gets another.
    location = file.parent if file.name == "__init__.py" else file.with_suffix("")
    if str(location.parent) not in sys.path:
        sys.path.append(str(location.parent))
    name = location.name
    taken = name.isidentifier() and (name in sys.modules or importlib.util.find_spec(name))
    origin = getattr(sys.modules.get(name), "__file__", None) or getattr(taken, "origin", None)
    if "." in name or (taken and (origin is None or Path(origin).resolve() != file)):
        name = f"recipe_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
        os.environ[f"TRAINLIB_{name.upper()}"] = str(file)  # Workers look it up there.
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def own_function(owner: Any, name: str) -> Any:
    """A helper that the recipe has imported from trainlib is not its own function of that name."""
    function = getattr(owner, name, None)
    is_ours = (getattr(function, "__module__", None) or "").startswith("trainlib.")
    return function if callable(function) and not is_ours else None
