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
    """Where a module keeps its submodules, its buffers and its plain attributes."""
    return [module._modules, module._buffers, vars(module)]


def have_ddp_ignore(model: nn.Module, names: Iterable[str]) -> None:
    vars(model)["_ddp_params_and_buffers_to_ignore"] = list(names)


def spectral_norms(model: nn.Module) -> list[tuple[Callable[[], object], list[Tensor]]]:
    """For each spectral norm, of torch's two kinds: one power iteration, and its two vectors."""
    found: list[tuple[Callable[[], object], list[Tensor]]] = []
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                vectors = [getattr(module, f"{hook.name}_{letter}") for letter in "uv"]
                found.append((partial(hook.compute_weight, module, True), vectors))
        if isinstance(module, nn.utils.parametrize.ParametrizationList):
            for norm in module:
                if isinstance(norm, _SpectralNorm) and hasattr(norm, "_u"):
                    found.append((partial(_iterate, module, norm), [norm._u, norm._v]))
    return found


def _iterate(parametrizations: nn.Module, norm: nn.Module) -> None:
    was_training, norm.training = norm.training, True
    parametrizations()
    norm.training = was_training


def transformer_layer_classes(model: nn.Module) -> list[str]:
    """The names of the layers that a `transformers` model wants to have sharded as units."""
    return list(getattr(model, "_no_split_modules", None) or ())
