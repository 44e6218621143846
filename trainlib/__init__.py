"""A thin library of training functions on Accelerate. __init__.pyi lists the public names."""

import lazy_loader

# Imported now, since it notes the parent process before torch's slow import.
from trainlib.distributed import launcher  # noqa: F401
from trainlib.garbage import collecting_seldom
from trainlib.modules import redirect, redirects

# So that --help and mistakes in a config need not wait for torch.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    with collecting_seldom():
        globals()[name] = _load(name)
    return globals()[name]


if redirects():  # A run has spawned this process, which must import the same code.
    redirect(redirects())
