"""Wrap a model and its loss for DDP, autocast and `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from trainlib.distributed.fsdp import is_sharded
from trainlib.errors import UserError, did_you_mean
from trainlib.loop.losses import LossModule


def prepare_model(
    model: nn.Module,
    compute_loss: Callable[..., Any],
    accelerator: Accelerator,
    *,
    compile: bool | str = False,
    return_dict: bool = False,
) -> nn.Module:
    """A module for the step that computes `compute_loss(model, batch)` on any layout.

    `compile` is True, or the name of a `torch.compile` backend. With `return_dict`, the module
    always returns a dict with "loss", also where `compute_loss` returns a bare tensor.
    """
    uses_ddp = accelerator.num_processes > 1 and not is_sharded(model)
    module = LossModule(model, compute_loss, for_ddp=uses_ddp, return_dict=return_dict)
    if compile:
        backend = "inductor" if compile is True else compile
        known = torch.compiler.list_backends(())
        if backend not in known:
            raise UserError(f"Unknown compile backend '{backend}'. {did_you_mean(backend, known)}")
        # By default, torch switches to a graph for all shapes once it has seen a second one. That
        # graph draws and rounds differently, so a step would depend on when the process began.
        module.compile(backend=backend, dynamic=False)
    if accelerator.num_processes > 1 and not uses_ddp:
        return module
    prepared: nn.Module = accelerator.prepare_model(module)
    return prepared
