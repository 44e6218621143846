"""Compute in fp32 whatever the weights' type, to compare results without bf16's rounding."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class InFp32(TorchFunctionMode):
    """Inside it, each operation converts its own arguments, so the model is not copied."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        halves = torch.float16, torch.bfloat16
        args = [x.float() if isinstance(x, Tensor) and x.dtype in halves else x for x in args]
        return function(*args, **(kwargs or {}))
