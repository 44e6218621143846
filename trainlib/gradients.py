"""What a step does to the gradients: clear, measure, clip and mute them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.sharding import whole


def clear_gradients(optimizer: Optimizer) -> None:
    if type(optimizer).zero_grad is not Optimizer.zero_grad:
        return optimizer.zero_grad()
    for group in optimizer.param_groups:  # The same, without the cost of its marks for profilers.
        for parameter in group["params"]:
            parameter.grad = None


def with_gradients(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def clip_gradients(parameters: list[Tensor], max_norm: float | None, norm_type: float) -> Tensor:
    """Scale the gradients down to `max_norm`, if there is one. Returns their norm before that."""
    gradients = [g for p in parameters if (g := p.grad) is not None]
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    # As nn.utils.get_total_norm, whose sorting by device costs more than a small model's norm.
    device = dense[0].device
    norms = [
        n if n.device == device else n.to(device) for n in torch._foreach_norm(dense, norm_type)
    ]
    norm: Tensor = whole(torch.linalg.vector_norm(torch.stack(norms), norm_type))
    if max_norm is not None:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm


@contextmanager
def muting_gradients(loss: Tensor) -> Iterator[None]:
    """For a pass of weight zero, since NaN times zero is still NaN.

    The parameters are found from the loss: under FSDP they are not those that the model lists.
    """
    nodes, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    with ExitStack() as handles:
        for node in nodes:
            if hasattr(node, "variable"):
                handles.enter_context(node.variable.register_hook(_zeroed))
        yield


def _zeroed(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)
