"""From the wrappers around a model or an optimizer, back to the plain one."""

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
    """The plain model inside DDP, `torch.compile` and `prepare_model`."""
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
    """Accelerate's wrapper is slower, and misses the steps that a fused optimizer skips in fp16."""
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def optimizers_in(thing: Any) -> dict[str, Optimizer]:
    """The members of a combined optimizer by name, a lone one under "", and otherwise none."""
    thing = unwrap_optimizer(thing)
    if not isinstance(thing, Optimizer):
        return {}
    if not isinstance(thing, Mapping):
        return {"": thing}
    return {
        f"{name}.{inner}".rstrip("."): optimizer
        for name, member in thing.items()
        for inner, optimizer in optimizers_in(member).items()
    }


def plain_name(name: str) -> str:
    """A parameter's name without the traces of compiled submodules."""
    return name.replace(f"{COMPILED}.", "")


def plain_state_dict(model: nn.Module) -> dict[str, Any]:
    return {plain_name(key): value for key, value in unwrap(model).state_dict().items()}


def address(value: Any) -> int | None:
    """Where a dense tensor's values lie, which is the same for all names of a tied weight."""
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    if not is_dense or nn.parameter.is_lazy(value):
        return None
    return local_tensor(value).data_ptr() or None


def is_large_and_frozen(tensor: Tensor) -> bool:
    """Such a weight is not copied in advance: with a pretrained base, they are nearly all."""
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad and tensor.nbytes >= 2**16


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Eval mode, and afterwards each submodule's own mode again: a frozen BatchNorm stays so."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])  # Some layers, such as LoRA's, do work when their mode changes.
        for module, training in modes:
            module.training = training
