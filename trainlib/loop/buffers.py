"""Undo what a forward pass does to a model's buffers."""

from collections.abc import Callable

import torch
from torch import nn


def remember_buffers(model: nn.Module) -> Callable[[], None]:
    """For a training pass that must not count: a function that puts the buffers' values back."""
    saved = {name: buffer.clone() for name, buffer in model.named_buffers()}

    @torch.no_grad()
    def restore() -> None:
        for name, buffer in model.named_buffers():
            if name in saved and saved[name].shape == buffer.shape:  # A cache may have grown.
                buffer.copy_(saved[name])

    return restore
