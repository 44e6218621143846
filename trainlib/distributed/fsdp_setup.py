"""Shard a model with FSDP2, so that each process holds a part of every parameter."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.distributed.processes import world_size
from trainlib.errors import UserError
from trainlib.internals.layers import transformer_layer_classes


class _Root(nn.Module):
    """FSDP's root module, whose forward pass calls any function of the model: see `fsdp.bind`.

    FSDP gathers parameters only around a forward pass, and a loss may call other methods.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # Layers inside blocks that are gathered with the root, and not with their block.
        self.layers_of_blocks = nn.ModuleList()

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.model, *arguments)


def wants_sharding() -> bool:
    """Return whether the launcher has asked for FSDP, and there are several processes."""
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and world_size() > 1


def shard_model(model: nn.Module, device: torch.device, *, bf16: bool = False) -> None:
    """Shard the model in place, on CPUs or GPUs. Call it before the optimizer is built.

    A block, such as a transformer layer, is gathered only while it runs. The rest is gathered for
    the whole pass.

    With `bf16`, blocks are gathered in that type. Autocast's own copies of their weights would be
    kept for the backward pass, so each process would hold the whole model.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            raise UserError(f"FSDP cannot shard the scalar {name}. Give it the shape (1,).")
        parameter.data = parameter.data.contiguous()  # FSDP refuses channels-last.
    mesh = init_device_mesh(device.type, (world_size(),))
    shard = partial(fully_shard, mesh=mesh, reshard_after_forward=True)
    # The inputs are left to autocast: bf16 cannot hold a position or a time step.
    bf16_policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    root = _Root(model)
    for block in _find_blocks(model, _block_classes(model), _count_uses(model)):
        if not bf16 or _needs_fp32(block):
            shard(block)
            continue
        fp32_layers = nn.ModuleList(_fp32_layers(block))
        for layer in fp32_layers:
            if isinstance(layer, nn.RNNBase):
                shard(layer)
            else:  # A block may read a norm's or an embedding's weight without calling it.
                root.layers_of_blocks.append(layer)
        shard(block, mp_policy=bf16_policy, ignored_params=set(fp32_layers.parameters()))
        for layer in block.modules():
            if type(layer) is nn.Linear:
                vars(layer).setdefault("forward", partial(_linear_in_input_dtype, layer))
    shard(root)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _leave_weights_in_place
    vars(model)["_fsdp_root"] = root  # Not as a submodule.


def _block_classes(model: nn.Module) -> Collection[str]:
    """Return the class names of the blocks, if the launcher or a `transformers` model has any."""
    names = set(os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP", "").replace(",", " ").split())
    unknown = names - {type(module).__name__ for module in model.modules()}
    if unknown:
        raise UserError(f"The model has no layer of the class {min(unknown)} for FSDP to wrap.")
    return names or transformer_layer_classes(model)


def _find_blocks(
    module: nn.Module, classes: Collection[str], uses_in_model: Counter[int]
) -> Iterator[nn.Module]:
    """Yield the submodules that FSDP is to gather one at a time.

    They are the outermost layers of these classes. With no classes, they are the members of a
    `ModuleList` or a `Sequential` that have submodules. A layer that shares a weight with the rest
    of the model, or that has no `forward`, cannot be a block.
    """
    for child in module.children():
        if classes:
            is_block = type(child).__name__ in classes
        else:
            has_children = bool(list(child.children()))
            is_block = has_children and isinstance(module, nn.ModuleList | nn.Sequential)
        is_tied = any(uses_in_model[key] > uses for key, uses in _count_uses(child).items())
        if is_block and not is_tied and _has_forward(child):
            yield child
        else:
            yield from _find_blocks(child, classes, uses_in_model)


def _count_uses(module: nn.Module) -> Counter[int]:
    """Return how many names each parameter has in the module, by its id. A tied one has several."""
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _needs_fp32(layer: nn.Module) -> bool:
    """Return whether autocast may leave a layer's weights in fp32: a norm, embedding or RNN."""
    own = list(layer.parameters(recurse=False))
    if not own or len(own) < len(list(layer.parameters())):  # Its submodules have weights too.
        return False
    has_only_vectors = all(parameter.ndim == 1 for parameter in own)
    is_embedding_or_rnn = isinstance(layer, nn.Embedding | nn.RNNBase)
    return _has_forward(layer) and (has_only_vectors or is_embedding_or_rnn)


def _fp32_layers(block: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers in a block that need fp32, and share no weight with the rest of it."""
    uses = _count_uses(block)
    for layer in block.modules():
        if _needs_fp32(layer) and all(uses[key] == 1 for key in _count_uses(layer)):
            yield layer


def _linear_in_input_dtype(layer: nn.Linear, input: Tensor) -> Tensor:
    """Run a linear layer with bf16 weights, and outside autocast convert them to the input's dtype.

    A block may turn autocast off and pass fp32, as the router of a mixture of experts does.
    """
    if torch.is_autocast_enabled(input.device.type):
        return nn.functional.linear(input, layer.weight, layer.bias)
    bias = None if layer.bias is None else layer.bias.to(input.dtype)
    return nn.functional.linear(input, layer.weight.to(input.dtype), bias)


def _leave_weights_in_place() -> None:
    """Stand in for an RNN's `flatten_parameters`.

    cuDNN would move the weights to memory that FSDP never fills again.
    """
