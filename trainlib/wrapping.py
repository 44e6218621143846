"""The wrappers around a model for training, and the way back to the plain model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from trainlib.errors import UserError, did_you_mean
from trainlib.losses import split_result


class LossModule(nn.Module):
    """A module whose forward is the loss. DDP wraps this one, so the user's model stays plain."""

    def __init__(
        self, model: nn.Module, compute_loss: Callable[..., Any], *, distributed: bool
    ) -> None:
        super().__init__()
        self.model = model
        self.compute_loss = partial(compute_loss, model)
        # DDP waits for a backward pass on every process. A loss with no gradient hangs on this.
        self.anchor = nn.Parameter(torch.zeros(1)) if distributed else None

    def forward(self, batch: Any) -> dict[Any, Any]:
        loss, monitors, outputs = split_result(self.compute_loss(batch))
        # On CPUs the anchor stays unused, or DDP would warn that nothing is. On GPUs an unused
        # parameter would cost a wait for the device at every step.
        if self.anchor is not None and not (loss.requires_grad and self.anchor.is_cpu):
            loss = loss + 0 * self.anchor.sum()
        return {**outputs, **monitors, "loss": loss}


def prepare_model(
    model: nn.Module,
    compute_loss: Callable[..., Any],
    accelerator: Accelerator,
    *,
    compile: bool | str = False,
) -> nn.Module:
    """A module for `train_step` that computes `compute_loss(model, batch)` on any layout.

    `compile` is True, or the name of a `torch.compile` backend.
    """
    module = LossModule(model, compute_loss, distributed=accelerator.num_processes > 1)
    if compile:
        backend, known = (
            "inductor" if compile is True else compile,
            torch.compiler.list_backends(()),
        )
        if backend not in known:
            raise UserError(f"Unknown compile backend '{backend}'. {did_you_mean(backend, known)}")
        # By default, torch switches to a graph for all shapes once it has seen a second one. That
        # graph draws and rounds differently, so a step would depend on when the process began.
        module.compile(backend=backend, dynamic=False)
    prepared: nn.Module = accelerator.prepare_model(module)
    return prepared


def unwrap(model: Any, *, keep_loss: bool = False) -> Any:
    """The plain model inside DDP, `torch.compile` and `prepare_model`."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif "_orig_mod" in getattr(model, "_modules", ()):
            model = model._orig_mod
        elif isinstance(model, LossModule) and not keep_loss:
            model = model.model
        else:
            return model


def plain_name(name: str) -> str:
    """A parameter's name without the traces of compiled submodules."""
    return name.replace("_orig_mod.", "")


def plain_state_dict(model: nn.Module) -> dict[str, Any]:
    return {plain_name(key): value for key, value in unwrap(model).state_dict().items()}


def address(value: Any) -> int | None:
    """Where a dense tensor's values lie, which is the same for all names of a tied weight."""
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value.data_ptr() or None if is_dense and not nn.parameter.is_lazy(value) else None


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
