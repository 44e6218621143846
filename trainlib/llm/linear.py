"""Linear layers that compute in another type than they are stored in, and keep no copy for that.

An adapter trains in fp32 on inputs in bf16. And most CPUs have no instructions for bf16, and
multiply from two to over ten times as fast in fp32.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainlib.internals.cpu import cpu_has_bf16
from trainlib.readers.extras import import_extra

_SLOW_ON_THIS_CPU = (torch.float16,) if cpu_has_bf16() else (torch.float16, torch.bfloat16)


def is_slow(tensor: Tensor) -> bool:
    """Whether products in its type are far slower than in fp32."""
    return tensor.is_cpu and tensor.dtype in _SLOW_ON_THIS_CPU


class _ProductInFp32(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        is_autocast = torch.is_autocast_enabled(inputs.device.type)
        return F.linear(inputs, weight) if is_autocast else F.linear(inputs.float(), weight.float())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs, weight = context.saved_tensors
        of_inputs = gradient @ weight.to(gradient.dtype)
        if inputs is None:
            return of_inputs, None
        return of_inputs, gradient.flatten(0, -2).T @ inputs.flatten(0, -2).to(gradient.dtype)


def _frozen(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if not is_slow(inputs):
        return F.linear(inputs, layer.weight, layer.bias)
    outputs: Tensor = _ProductInFp32.apply(inputs, layer.weight)
    return (outputs if layer.bias is None else outputs + layer.bias).to(inputs.dtype)


def _adapted(layer: Any, inputs: Tensor) -> Any:
    """What peft computes. It would keep an fp32 copy of the inputs, and make two of the outputs."""
    if layer.disable_adapters or layer.merged or layer.active_adapters != ["default"]:
        return type(layer).forward(layer, inputs)
    narrow = _ProductInFp32.apply(layer.lora_dropout.default(inputs), layer.lora_A.default.weight)
    change = layer.lora_B.default(narrow * layer.scaling["default"])
    outputs = layer.base_layer(inputs)
    return (outputs + change).to(outputs.dtype)


def make_lean(model: nn.Module) -> None:
    """The layers keep their classes and their weights' names."""
    for layer in model.modules():
        if type(layer) is nn.Linear and not layer.weight.requires_grad:
            vars(layer)["forward"] = partial(_frozen, layer)
        elif type(layer) is import_extra("peft").tuners.lora.Linear:  # Others compute otherwise.
            vars(layer)["forward"] = partial(_adapted, layer)
