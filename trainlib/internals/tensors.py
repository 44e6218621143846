"""Private parts of torch's tensors and autograd."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

# Whether two tensors are views of the same memory.
shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


def call_after_backward(function: Callable[[], Any]) -> None:
    """From inside a backward pass: call this function as the pass ends, as DDP does its own."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def as_plain_parameters(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call it past the `__torch_function__` of its arguments' classes."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*arguments, **keywords)


def frame_of(thread: int) -> FrameType:
    """Where that thread is, for another thread to see."""
    return sys._current_frames()[thread]


def times_written(tensor: Tensor) -> int:
    """A count that each change in place raises, unless that is made through `.data`."""
    return 0 if tensor.is_inference() else tensor._version
