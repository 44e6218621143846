"""Undo what a forward pass does to a model's buffers."""

from collections.abc import Callable

import torch
from torch import nn


def remember_buffers(model: nn.Module) -> Callable[[], None]:
    """Copy the model's buffers, and return a function that puts their values back.

    This undoes a forward pass in train mode that must not count, as in BatchNorm's statistics.
    """
    saved = {name: buffer.clone() for name, buffer in model.named_buffers()}

    @torch.no_grad()
    def restore() -> None:
        for name, buffer in model.named_buffers():
            if name in saved and saved[name].shape == buffer.shape:  # A cache may have grown.
                buffer.copy_(saved[name])

    return restore
