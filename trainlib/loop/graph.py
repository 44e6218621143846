"""Find the tensors that a loss gives gradients to, by walking its autograd graph."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor


def leaf_tensors(*losses: Tensor) -> list[Tensor]:
    """Return the tensors, usually parameters, whose `grad` a backward pass of the losses sets."""
    visited = set()
    to_visit = [loss.grad_fn for loss in losses]
    while to_visit:
        node = to_visit.pop()
        if node is not None and node not in visited:
            visited.add(node)
            to_visit += [source for source, _ in node.next_functions]
    # Only the nodes that accumulate a leaf's gradient have a `variable`.
    return [node.variable for node in visited if hasattr(node, "variable")]


@contextmanager
def zeroing_gradients(loss: Tensor) -> Iterator[None]:
    """Make a backward pass of this loss add only zeros to the gradients, inside this context.

    Multiplying the loss by zero is not enough, since NaN times zero is still NaN. The parameters
    are found from the loss: under FSDP they are not those that the model lists.
    """
    with ExitStack() as handles:
        for leaf in leaf_tensors(loss):
            handles.enter_context(leaf.register_hook(_zeros_like))
        yield


def _zeros_like(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)
