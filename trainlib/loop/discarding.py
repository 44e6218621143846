"""Keep a pass that must not count from leaving a trace in the buffers or the gradients."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn


def remember_buffers(model: nn.Module) -> Callable[[], None]:
    """A function that puts BatchNorm's statistics, and all other buffers, back as they are now."""
    saved = {name: buffer.clone() for name, buffer in model.named_buffers()}

    @torch.no_grad()
    def restore() -> None:
        for name, buffer in model.named_buffers():
            if name in saved and saved[name].shape == buffer.shape:  # A cache may have grown.
                buffer.copy_(saved[name])

    return restore


@contextmanager
def keeping_buffers(model: nn.Module) -> Iterator[None]:
    restore_buffers = remember_buffers(model)
    yield
    restore_buffers()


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
