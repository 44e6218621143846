"""A thin library of training functions on Accelerate. __init__.pyi lists the public names."""

import os
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from types import ModuleType

import lazy_loader

# Imported now, since it notes the parent process before torch's slow import.
from trainlib.distributed import launcher  # noqa: F401

# So that --help and mistakes in a config need not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# A public name imports for ever from the module that it was released in.
_MOVED = {
    "trainlib.accelerator": "trainlib.distributed.accelerator",
    "trainlib.batches": "trainlib.data.batches",
    "trainlib.ema": "trainlib.optim.ema",
    "trainlib.epoch": "trainlib.loop.epoch",
    "trainlib.evaluation": "trainlib.loop.evaluation",
    "trainlib.fetching": "trainlib.data.generated",
    "trainlib.hooks": "trainlib.loop.hooks",
    "trainlib.loader": "trainlib.data.build",
    "trainlib.losses": "trainlib.loop.losses",
    "trainlib.meters": "trainlib.loop.meters",
    "trainlib.progress": "trainlib.loop.progress",
    "trainlib.rates": "trainlib.optim.schedule",
    "trainlib.recipe": "trainlib.run.recipe",
    "trainlib.schedule": "trainlib.optim.schedule",
    "trainlib.step": "trainlib.loop.step",
    "trainlib.timers": "trainlib.loop.timers",
    "trainlib.wrapping": "trainlib.loop.prepare",
}


class _MovedModules(MetaPathFinder, Loader):
    """Answers the import of a module's old name with the module itself."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_MOVED[module.__name__])


class _RenamedRecipes(MetaPathFinder):
    """Lets a spawned worker import a recipe whose own name was taken: see run/importing.py."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        file = os.environ.get(f"TRAINLIB_{name.upper()}") if name.startswith("recipe_") else None
        return spec_from_file_location(name, file) if file else None


sys.meta_path += [_MovedModules(), _RenamedRecipes()]
