"""A thin library of training functions on Accelerate. __init__.pyi lists the public names."""

import lazy_loader

from trainlib import launcher  # noqa: F401  # Now: it notes the parent before torch's slow import.

# So that --help and mistakes in a config need not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
