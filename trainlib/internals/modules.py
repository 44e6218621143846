"""The private attributes of `nn.Module` that saving and stepping need."""

from torch import Tensor, nn

# The name of the submodule in which `torch.compile` keeps the module that it was given.
COMPILED = "_orig_mod"
# The attributes in which a module keeps its parameters, buffers and submodules, or their names.
MEMBER_TABLES = {"_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"}


def uncompiled(module: object) -> nn.Module | None:
    """Return the module inside a `torch.compile` wrapper, or None if this is no such wrapper."""
    children: dict[str, nn.Module] = getattr(module, "_modules", {})
    # A TorchScript module's table has no `get`.
    return children[COMPILED] if COMPILED in children else None  # noqa: SIM401


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return a module's direct parameters by name, far faster than `named_parameters` does."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return a module's direct buffers by name. Unlike `named_buffers`, it includes None values."""
    return module._buffers


def ignored_by_ddp(model: nn.Module) -> list[str]:
    """Return the names of the parameters and buffers that DDP is told not to synchronize."""
    return list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
