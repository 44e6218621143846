"""Private attributes of any `nn.Module`, that saving and stepping need."""

from typing import Any

from torch import Tensor, nn

# The submodule under which `torch.compile` keeps the module that it was given.
COMPILED = "_orig_mod"


def uncompiled(module: Any) -> nn.Module | None:
    """The module that `torch.compile` has wrapped in this one, if it has."""
    inner: nn.Module | None = getattr(module, "_modules", {}).get(COMPILED)
    return inner


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """A module's own buffers by name, also those that are None."""
    return module._buffers


def ignored_by_ddp(model: nn.Module) -> list[str]:
    """The names of the parameters and buffers that each process keeps for itself."""
    return list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
