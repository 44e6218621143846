"""A thin library of training functions on Accelerate. __init__.pyi lists the public names."""

import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location

import lazy_loader

# Imported now, since it notes the parent process before torch's slow import.
from trainlib.distributed import launcher  # noqa: F401

# So that --help and mistakes in a config need not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


class _RenamedRecipes(MetaPathFinder):
    """Lets a spawned worker import a recipe whose own name was taken: see recipe/importing.py."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        file = os.environ.get(f"TRAINLIB_{name.upper()}") if name.startswith("recipe_") else None
        return spec_from_file_location(name, file) if file else None


sys.meta_path.append(_RenamedRecipes())
