"""Compute in fp32 whatever the weights' type, to compare results without bf16's rounding."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class InFp32(TorchFunctionMode):
    """A context in which each torch operation gets fp32 in place of fp16 and bf16 tensors.

    Only one operation's arguments are converted at a time, so the model is not copied.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = {name: _to_fp32(value) for name, value in (kwargs or {}).items()}
        return function(*map(_to_fp32, args), **options)


def _to_fp32(value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value
