"""Get the plain model or optimizer, and its plain names, from inside the wrappers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.distributed.fsdp import local_tensor
from trainlib.internals.modules import COMPILED, uncompiled


class ModelWrapper(nn.Module):
    """A module of ours around the user's, which `unwrap` sees through."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model


def unwrap(model: Any, *, keep_loss: bool = False) -> Any:
    """Return the plain model inside DDP, `torch.compile` and `prepare_model`.

    With `keep_loss`, stop at the module of `prepare_model` whose forward pass computes the loss.
    Anything that is not wrapped, such as a list of models, is returned as it is.
    """
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif (inner := uncompiled(model)) is not None:
            model = inner
        elif isinstance(model, ModelWrapper) and not keep_loss:
            model = model.model
        else:
            return model


def unwrap_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside Accelerate's wrapper, and anything else as it is.

    The wrapper is slower, and misses the steps that a fused optimizer skips in fp16.
    """
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters of all groups, in the order in which `state_dict` numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizers_in(value: object) -> dict[str, Optimizer]:
    """Return the plain optimizers that a value consists of, by name.

    A single optimizer has the name "". The members of a combined one have their own names, joined
    by dots if they are nested. A value that is not an optimizer gives {}.
    """
    value = unwrap_optimizer(value)
    if not isinstance(value, Optimizer):
        return {}
    if not isinstance(value, Mapping):
        return {"": value}
    optimizers = {}  # The value is an `Optimizers`: both an optimizer and a mapping of its members.
    for name, member in value.items():
        for inner_name, optimizer in optimizers_in(member).items():
            optimizers[f"{name}.{inner_name}".rstrip(".")] = optimizer
    return optimizers


def plain_name(name: str) -> str:
    """Return a parameter's name without the "_orig_mod." that a compiled submodule adds."""
    return name.replace(f"{COMPILED}.", "")


def plain_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return the state dict that the model would have without any wrapper."""
    return {plain_name(key): value for key, value in unwrap(model).state_dict().items()}


def address(value: Any) -> int | None:
    """Return a dense tensor's memory address, which all names of a tied weight have in common.

    A sparse, lazy or empty tensor gives None, as does any other value.
    """
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    if not is_dense or nn.parameter.is_lazy(value):
        return None
    return local_tensor(value).data_ptr() or None


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and afterwards give each submodule its own mode again.

    So a BatchNorm that was in eval mode inside a training model stays in eval mode.
    """
    was_training = model.training
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)  # Some layers, such as LoRA's, do work when their mode changes.
        for module, training in modes:
            if module.training != training:  # To set a module's attribute is slow.
                module.training = training
