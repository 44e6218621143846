"""Private parts of torch's tensors and autograd."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

# Whether two tensors are views of the same memory.
shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


def call_after_backward(function: Callable[[], None]) -> None:
    """Have the backward pass that is now running call this function as it ends, as DDP does."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def call_without_subclasses(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call a function, and skip the `__torch_function__` of any tensor subclass."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*arguments, **keywords)


def frame_of(thread: int) -> FrameType:
    """Return the innermost stack frame of the thread with this id."""
    return sys._current_frames()[thread]


def version_of(tensor: Tensor) -> int:
    """Return a count that each in-place change raises, unless it is made through `.data`."""
    return 0 if tensor.is_inference() else tensor._version
