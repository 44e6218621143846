"""Modules that are imported from given files: a run's own code, or a recipe whose name is taken.

They are listed in an environment variable, so that workers and trials import the same.
"""

import json
import os
import sys
from functools import lru_cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

VARIABLE = "TRAINLIB_MODULES"
_parse = lru_cache(1)(json.loads)  # `redirects` is called at every import.

# For each module's name: [the file with its source, the path to give it as `__file__`].
# Under the key "#recipe" is the name of the module that is a stored run's recipe.
Redirects = dict[str, Any]


def redirects() -> Redirects:
    """Return the modules that are now imported from given files."""
    return dict(_parse(os.environ.get(VARIABLE, "{}")))


def redirect(modules: Redirects) -> None:
    """Import these modules from their given files from now on, and all others as usual."""
    sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, ModuleFinder)]
    os.environ.pop(VARIABLE, None)
    if modules:
        sys.meta_path.insert(0, ModuleFinder())
        os.environ[VARIABLE] = json.dumps(modules)


class SourceLoader(SourceFileLoader):
    """Loads from source alone, since cached bytecode misses a small edit within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class ModuleFinder(MetaPathFinder):
    """Finds the modules that `redirects` lists."""

    inherited_by_workers = True  # data/workers.py installs such finders in spawned workers.

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name not in redirects():
            return None
        source, file = redirects()[name]
        loader = SourceLoader(name, source)
        folders = [str(Path(file).parent)] if loader.is_package(name) else None
        return spec_from_file_location(
            name, file, loader=loader, submodule_search_locations=folders
        )
