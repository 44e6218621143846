"""The parameters that a loss reaches, found through its graph."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor


@contextmanager
def muting_gradients(loss: Tensor) -> Iterator[None]:
    """For a pass of weight zero, since NaN times zero is still NaN.

    The parameters are found from the loss: under FSDP they are not those that the model lists.
    """
    with ExitStack() as handles:
        for leaf in leaves_of(loss):
            handles.enter_context(leaf.register_hook(_zeroed))
        yield


def leaves_of(*losses: Tensor) -> list[Tensor]:
    """The tensors that get a gradient from these losses."""
    nodes, pending = set(), [loss.grad_fn for loss in losses]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _zeroed(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)
