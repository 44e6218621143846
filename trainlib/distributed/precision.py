"""Compute in fp32 whatever the weights' type, to compare results without bf16's rounding."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class InFp32(TorchFunctionMode):
    """Inside it, each operation converts its own arguments, so the model is not copied."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = {name: _widened(value) for name, value in (kwargs or {}).items()}
        return function(*map(_widened, args), **options)


def _widened(value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value
