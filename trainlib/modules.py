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
_parse = lru_cache(1)(json.loads)


def redirects() -> dict[str, Any]:
    """For each module's name, the file with its source, and the path to give it as `__file__`."""
    return dict(_parse(os.environ.get(VARIABLE, "{}")))


def redirect(modules: dict[str, Any]) -> None:
    """Import these `redirects` from now on. With none, Python imports as it did before."""
    sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, ModuleFinder)]
    os.environ.pop(VARIABLE, None)
    if modules:
        sys.meta_path.insert(0, ModuleFinder())
        os.environ[VARIABLE] = json.dumps(modules)


class SourceLoader(SourceFileLoader):
    """It writes no bytecode, and reads none: that misses a small edit within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class ModuleFinder(MetaPathFinder):
    inherited_by_workers = True

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name not in redirects():
            return None
        source, file = redirects()[name]
        loader = SourceLoader(name, source)
        folders = [str(Path(file).parent)] if loader.is_package(name) else None
        return spec_from_file_location(
            name, file, loader=loader, submodule_search_locations=folders
        )
