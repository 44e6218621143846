"""A frozen base in 4 or 8 bits, quantised by bitsandbytes.

The layers of bitsandbytes keep their scales where `load_state_dict` does not reach, and on some
CPUs repack their weights in eval mode. So their numbers are moved to a layer with plain tensors.
"""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainlib import UserError
from trainlib.llm.linear import is_slow
from trainlib.readers.extras import import_extra

log = logging.getLogger("trainlib")
transformers = import_extra("transformers")
# peft imports bitsandbytes, which on some CPUs warns of a missing kernel that is not used here.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def nf4_options() -> dict[str, Any]:
    """Return the arguments with which `from_pretrained` quantises a model to NF4."""
    import_extra("bitsandbytes")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    # On the CPU, so that a run gets the same base on a machine with a GPU and on one without.
    return {"quantization_config": config, "device_map": "cpu"}


def prepare_quantised(model: Any, name: str, *, is_frozen: bool) -> None:
    """Make a quantised base ready for LoRA, or refuse it. Any other model is left as it is."""
    quantiser = getattr(model, "hf_quantizer", None)
    if quantiser is None:
        return
    method = quantiser.quantization_config.quant_method
    method = getattr(method, "value", method)
    if not quantiser.is_trainable:
        raise UserError(
            f"{name} is quantised with {method}, which has no backward pass. Name a copy that is "
            "not quantised. To hold that in 4 bits, set model.dtype to nf4."
        )
    if not is_frozen:
        raise UserError(f"{name} is quantised, so only adapters can train. Set model.lora_rank.")
    if method != "bitsandbytes":
        return
    layers = import_extra("bitsandbytes").nn
    for path, layer in list(model.named_modules()):
        if isinstance(layer, layers.Linear4bit | layers.Linear8bitLt):
            model.set_submodule(path, QuantisedLinear(layer))
    if any("experts" in path and weight.ndim == 3 for path, weight in model.named_parameters()):
        log.warning(f"bitsandbytes cannot quantise the experts of {name}, so they keep their size.")
    quantiser.remove_quantization_config(model)
    model.cpu()  # One that is stored quantised is loaded on a GPU, if there is one.


class QuantisedLinear(nn.Linear):
    """A frozen linear layer that dequantises its weight anew in each forward and backward pass.

    Attributes:
        weight: Codes, two to a byte in 4 bits.
        scales: The largest magnitude in each block of weights, or in 8 bits in each row.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        functional = import_extra("bitsandbytes").functional
        state = getattr(layer.weight, "quant_state", None)
        codes = layer.weight.data
        if state is None:
            self.kind, self.block_size = "int8", layer.in_features
            scales = layer.weight.SCB
        else:
            self.kind, self.block_size = state.quant_type, state.blocksize
            codes = codes.view(torch.uint8)  # They may be stored under another type.
            scales = state.absmax
            if state.nested:  # The scales are quantised too.
                scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
        self.weight = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(scales.float(), requires_grad=False)
        self.bias = layer.bias
        self.was_conv1d = not issubclass(layer.source_cls, nn.Linear)

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        """Return the weight, as (out_features, in_features)."""
        scales = self.scales.float()  # FSDP may have gathered them in bf16.
        if self.kind == "int8":
            return (self.weight * (scales / 127)[:, None]).to(dtype)
        shape = self.out_features, self.in_features
        weight: Tensor = torch.ops.bitsandbytes.dequantize_4bit(
            self.weight, scales, self.block_size, self.kind, shape, dtype
        )
        return weight

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = _Product.apply(inputs.float() if is_slow(inputs) else inputs, self)
        return outputs.to(inputs.dtype)

    def in_fp32(self) -> nn.Module:
        """Return a plain layer on the host, of the class that the unquantised model has here."""
        weight = self.dequantised(torch.float32).cpu()
        with torch.device("meta"):
            if self.was_conv1d:  # GPT-2's kind of layer, whose weight is transposed.
                layer = transformers.Conv1D(self.out_features, self.in_features)
                weight = weight.T.contiguous()
            else:
                layer = nn.Linear(self.in_features, self.out_features, bias=False)
        layer.weight = nn.Parameter(weight, requires_grad=False)
        if self.bias is not None:
            layer.bias = nn.Parameter(self.bias.to("cpu", torch.float32), requires_grad=False)
        return layer  # type: ignore[no-any-return]


class _Product(torch.autograd.Function):
    """`F.linear`, which would keep the dequantised weight until the backward pass."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: QuantisedLinear) -> Tensor:
        context.layer = layer
        bias = None if layer.bias is None else layer.bias.to(inputs.dtype)
        return F.linear(inputs, layer.dequantised(inputs.dtype), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.layer.dequantised(gradient.dtype), None
