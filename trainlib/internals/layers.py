"""Private parts of torch's layers, and of the models around them."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

# What all of torch's batch norms derive from, and so what its conversion replaces.
BatchNorm = _BatchNorm


def module_tables(module: nn.Module) -> list[Mapping[str, Any]]:
    """Return the dicts in which a module keeps its submodules, buffers and plain attributes."""
    return [module._modules, module._buffers, vars(module)]


def set_ddp_ignored(model: nn.Module, names: Iterable[str]) -> None:
    """Tell a DDP wrapper that is built later not to sync these parameters and buffers."""
    vars(model)["_ddp_params_and_buffers_to_ignore"] = list(names)


def spectral_norms(model: nn.Module) -> list[tuple[Callable[[], object], list[Tensor]]]:
    """Return a pair for each spectral norm: a function for one power iteration, and its u and v.

    torch has two kinds: the older is a forward pre-hook, and the newer a parametrization.
    """
    found: list[tuple[Callable[[], object], list[Tensor]]] = []
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                vectors = [getattr(module, f"{hook.name}_{letter}") for letter in "uv"]
                found.append((partial(hook.compute_weight, module, True), vectors))
        if isinstance(module, nn.utils.parametrize.ParametrizationList):
            for norm in module:
                if isinstance(norm, _SpectralNorm) and hasattr(norm, "_u"):  # A vector has no u.
                    found.append((partial(_iterate, module, norm), [norm._u, norm._v]))
    return found


def _iterate(parametrizations: nn.Module, norm: nn.Module) -> None:
    """Compute a parametrized weight with its norm in train mode, which runs a power iteration."""
    was_training = norm.training
    norm.training = True
    parametrizations()
    norm.training = was_training


def transformer_layer_classes(model: nn.Module) -> list[str]:
    """Return the class names of the layers that a `transformers` model wants sharded as units."""
    return list(getattr(model, "_no_split_modules", None) or ())
