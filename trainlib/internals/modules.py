"""The private attributes of `nn.Module` that saving and stepping need."""

from torch import Tensor, nn

# The name of the submodule in which `torch.compile` keeps the module that it was given.
COMPILED = "_orig_mod"


def uncompiled(module: object) -> nn.Module | None:
    """Return the module inside a `torch.compile` wrapper, or None if this is no such wrapper."""
    inner: nn.Module | None = getattr(module, "_modules", {}).get(COMPILED)
    return inner


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return a module's direct buffers by name. Unlike `named_buffers`, it includes None values."""
    return module._buffers


def ignored_by_ddp(model: nn.Module) -> list[str]:
    """Return the names of the parameters and buffers that DDP is told not to synchronize."""
    return list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
