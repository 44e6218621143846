"""The wrappers around a model for training, and the way back to the plain model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from trainlib.dealing import Split
from trainlib.errors import UserError, did_you_mean
from trainlib.losses import split_result
from trainlib.sharding import call, is_sharded, local


class LossModule(nn.Module):
    """A module whose forward is the loss. DDP wraps this one, so the user's model stays plain."""

    def __init__(
        self, model: nn.Module, compute_loss: Callable[..., Any], *, distributed: bool
    ) -> None:
        super().__init__()
        self.model = model
        self.compute_loss = partial(call, compute_loss, model)
        # DDP waits for a backward pass on every process. A loss with no gradient hangs on this.
        self.anchor = nn.Parameter(torch.zeros(1)) if distributed else None

    def forward(self, batch: Any) -> Any:
        if self.anchor is None:
            return self.compute_loss(batch)
        loss, monitors, outputs = split_result(self.compute_loss(batch))
        # On CPUs the anchor stays unused, or DDP would warn that nothing is. On GPUs an unused
        # parameter would cost a wait for the device at every step.
        if not (loss.requires_grad and self.anchor.is_cpu):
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
    replicated = accelerator.num_processes > 1 and not is_sharded(model)
    module = LossModule(model, compute_loss, distributed=replicated)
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
    if accelerator.num_processes > 1 and not replicated:
        return module
    prepared: nn.Module = accelerator.prepare_model(module)
    return prepared


def check_sync_batchnorm(model: nn.Module, split: Split, accelerator: Accelerator) -> None:
    if split.processes == 1 or not any(isinstance(m, nn.SyncBatchNorm) for m in model.modules()):
        return
    last = 0 if split.drop_last else -(-(split.size % split.batch_size) // split.micro_batch_size)
    may_run_short = not split.size and not split.drop_last  # A stream's last batch is not known.
    if split.micro_batches % split.processes or last % split.processes or may_run_short:
        raise UserError(
            "SyncBatchNorm needs equally many micro-batches on each process at every step, or "
            "repeated samples would count in its statistics. Set train.drop_last, and a "
            "batch_size that is a multiple of micro_batch_size times the number of processes."
        )
    if accelerator.device.type == "cpu":
        raise UserError("torch's SyncBatchNorm does not run on CPUs.")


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
    return local(value).data_ptr() or None if is_dense and not nn.parameter.is_lazy(value) else None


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
