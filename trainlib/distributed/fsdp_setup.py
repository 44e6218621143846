"""Shard a model with FSDP2, so that each process holds a part of every parameter."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.distributed.processes import world_size
from trainlib.errors import UserError
from trainlib.internals.layers import transformer_layer_classes


class _Root(nn.Module):
    """FSDP gathers parameters around a forward pass. This one calls any function of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.layers_of_blocks = nn.ModuleList()  # These are gathered with it, not with their block.

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self.model, *arguments)


def wants_sharding() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and world_size() > 1


def shard_model(model: nn.Module, device: Any, *, bf16: bool = False) -> None:
    """In place, and before the optimizer is built. The same code runs on CPUs and GPUs.

    With `bf16`, blocks are gathered in that type. Autocast's own copies of their weights would be
    kept for the backward pass, so each process would hold the whole model.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            raise UserError(f"FSDP cannot shard the scalar {name}. Give it the shape (1,).")
        parameter.data = parameter.data.contiguous()  # It refuses channels-last.
    mesh, root = init_device_mesh(device.type, (world_size(),)), _Root(model)
    named = os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP", "").replace(",", " ").split()
    if unknown := set(named) - {type(module).__name__ for module in model.modules()}:
        raise UserError(f"The model has no layer of the class {min(unknown)} for FSDP to wrap.")
    classes = named or transformer_layer_classes(model)
    shard = partial(fully_shard, mesh=mesh, reshard_after_forward=True)
    # The inputs are left to autocast: bf16 cannot hold a position or a time step.
    halved = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    for block in _blocks(model, set(classes), _uses(model)):
        if bf16 and not _stays_fp32(block):
            kept = nn.ModuleList(_kept_in_fp32(block))
            for layer in kept:
                if isinstance(layer, nn.RNNBase):
                    shard(layer)
                else:  # A block may read a norm's or an embedding's weight without calling it.
                    root.layers_of_blocks.append(layer)
            shard(block, mp_policy=halved, ignored_params=set(kept.parameters()))
            for layer in block.modules():
                if type(layer) is nn.Linear:
                    vars(layer).setdefault("forward", partial(_linear, layer))
        else:
            shard(block)
    shard(root)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _leave_weights_in_place
    vars(model)["_fsdp_root"] = root  # Not as a submodule.


def _leave_weights_in_place() -> None:
    """cuDNN would move an RNN's weights to memory that FSDP never fills again."""


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    """A block with bf16 weights may turn autocast off and pass fp32, as a router does."""
    if torch.is_autocast_enabled(input.device.type):
        return nn.functional.linear(input, layer.weight, layer.bias)
    bias = None if layer.bias is None else layer.bias.to(input.dtype)
    return nn.functional.linear(input, layer.weight.to(input.dtype), bias)


def _stays_fp32(layer: nn.Module) -> bool:
    """Whether it is a layer whose weights autocast may leave alone, as it does a norm's."""
    own = list(layer.parameters(recurse=False))
    if not own or len(own) < len(list(layer.parameters())):
        return False
    is_called = type(layer).forward is not nn.Module.forward
    has_only_vectors = all(parameter.ndim == 1 for parameter in own)
    return is_called and (has_only_vectors or isinstance(layer, nn.Embedding | nn.RNNBase))


def _kept_in_fp32(block: nn.Module) -> Iterator[nn.Module]:
    uses = _uses(block)
    for layer in list(block.modules())[1:]:
        if _stays_fp32(layer) and all(uses[key] == 1 for key in _uses(layer)):
            yield layer


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _blocks(module: nn.Module, classes: set[str], uses: Counter[int]) -> Iterator[nn.Module]:
    """What is gathered one at a time: layers of these classes, or else the members of stacks."""
    for child in module.children():
        is_composite = next(child.children(), None) is not None
        is_stacked = is_composite and isinstance(module, nn.ModuleList | nn.Sequential)
        is_block = type(child).__name__ in classes if classes else is_stacked
        is_tied = any(uses[parameter] > n for parameter, n in _uses(child).items())
        if is_block and not is_tied and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _blocks(child, classes, uses)
