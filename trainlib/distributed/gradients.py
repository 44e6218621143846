"""Average the gradients over the processes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.distributed.collectives import gather
from trainlib.distributed.fsdp import is_shard, is_sharded
from trainlib.distributed.unwrapping import unwrap
from trainlib.errors import UserError


class GradientSync:
    """Syncs each gradient of a step once, whichever way the step has made it.

    DDP syncs during the last backward pass, but only the parameters that it was built with, and
    only if the forward pass went through it. `finish` syncs the rest.
    """

    def __init__(self, model: nn.Module, accelerator: Accelerator) -> None:
        if not (hasattr(model, "no_sync") or is_sharded(unwrap(model))):
            raise UserError("On several processes the model must be prepared: see prepare_model.")
        self._model, self._accelerator = model, accelerator
        self._went_through_ddp = False

    def earlier_pass(self) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self._accelerator.no_sync(self._model)
        return context

    @contextmanager
    def last_pass(self) -> Iterator[None]:
        def note_forward(*_: object) -> None:
            self._went_through_ddp |= torch.is_grad_enabled()

        self._went_through_ddp = False
        if hasattr(self._model, "no_sync"):
            with self._model.register_forward_pre_hook(note_forward):
                yield
        else:
            yield

    def finish(self, optimizer: Optimizer, *, weight: float) -> None:
        """Replace the optimizer's gradients that are still this process's own by their sum over
        the processes, each times its `weight`. What none has a gradient for stays without one.
        """
        synced = _ids_under_ddp(self._model) if self._went_through_ddp else set()
        rest = [
            parameter
            for group in optimizer.param_groups
            for parameter in group["params"]
            if id(parameter) not in synced and not is_shard(parameter)
        ]
        if not rest:
            return
        has_gradient = [parameter.grad is not None and weight > 0 for parameter in rest]
        by_parameter = zip(*gather(has_gradient), strict=True)
        for parameter, here, by_process in zip(rest, has_gradient, by_parameter, strict=True):
            if any(by_process):
                _all_reduce(parameter, weight if here else 0)
            else:
                parameter.grad = None


def _ids_under_ddp(model: nn.Module) -> set[int]:
    """`prepare_model` notes them. Of a model that was prepared otherwise, all are assumed."""
    noted: set[int] | None = getattr(unwrap(model, keep_loss=True), "ids_under_ddp", None)
    return noted or {id(parameter) for parameter in model.parameters()}


def _all_reduce(parameter: Tensor, weight: float) -> None:
    if parameter.grad is not None and weight:
        parameter.grad.mul_(weight)
    else:
        parameter.grad = torch.zeros_like(parameter)
    dist.all_reduce(parameter.grad)
