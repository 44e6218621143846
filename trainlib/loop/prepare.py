"""Wrap a model and its loss for DDP, autocast and `torch.compile`."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import TorchDynamoPlugin
from torch import nn

from trainlib.distributed.fsdp import is_sharded
from trainlib.internals.layers import set_ddp_ignored
from trainlib.internals.modules import ignored_by_ddp
from trainlib.loop.compile import compile_setting, compiled
from trainlib.loop.joint_loss import JointLoss
from trainlib.loop.losses import LossModule
from trainlib.loop.train_mode import set_trainable_to_train_mode


def prepare_model(
    model: nn.Module,
    compute_loss: Callable[..., Any],
    accelerator: Accelerator,
    *,
    compile: bool | str = False,
    return_dict: bool = False,
) -> nn.Module:
    """Wrap a model and its loss for DDP, autocast and `torch.compile`.

    Args:
        model: The plain model. It stays plain, so keep using it to save and to predict.
        compute_loss: `compute_loss(model, batch)` returns the mean loss, or a mapping with "loss".
            The mapping's other scalars (monitors) are averaged and logged too.
        accelerator: The `Accelerator` of this process.
        compile: True, or the name of a mode or a backend of `torch.compile`.
            False leaves the choice to the launcher.
        return_dict: Always return a dict with "loss", also if `compute_loss` gives a bare tensor.

    Returns:
        A module for the step. Calling it with a batch computes `compute_loss(model, batch)`.
    """
    set_trainable_to_train_mode(model)
    uses_ddp = accelerator.num_processes > 1 and not is_sharded(model)
    # A copy, since compiling replaces its `features`.
    joint = copy.copy(compute_loss) if isinstance(compute_loss, JointLoss) else None
    module = LossModule(model, joint or compute_loss, return_dict=return_dict)
    module.joint = joint
    if uses_ddp:
        _set_up_for_ddp(module, accelerator)
    compile = compile_setting(compile, accelerator)
    if compile and joint:  # Only the first part: the processes then exchange their features.
        joint.features = compiled(joint.features, model, compile)
        joint.is_compiled = True
    elif compile:
        module.compute_loss = compiled(module.compute_loss, model, compile)
    if accelerator.num_processes > 1 and not uses_ddp:  # FSDP has wrapped the model already.
        return module
    return _prepare_without_compiling(module, accelerator)


def _prepare_without_compiling(module: nn.Module, accelerator: Accelerator) -> nn.Module:
    """Call `accelerator.prepare_model`, which has no option to ignore the launcher's backend."""
    state = accelerator.state
    launchers_plugin = state.dynamo_plugin
    state.dynamo_plugin = TorchDynamoPlugin(backend="no")
    # Left to decide this, Accelerate would import DTensor, which takes a third of a second.
    to_device = accelerator.device_placement and not is_sharded(module)
    try:
        prepared: nn.Module = accelerator.prepare_model(module, device_placement=to_device)
    finally:
        state.dynamo_plugin = launchers_plugin
    return prepared


def _set_up_for_ddp(module: LossModule, accelerator: Accelerator) -> None:
    """Give the module its anchor (see `LossModule`), and choose the parameters that DDP syncs."""
    module.anchor = nn.Parameter(torch.zeros(1))
    # Where DDP looks for unused parameters on CPUs, the anchor stays unused, or DDP would warn that
    # nothing is. On GPUs an unused parameter would cost a wait for the device at every step.
    finds_unused = getattr(accelerator.ddp_handler, "find_unused_parameters", False)
    module.always_anchors = not (finds_unused and accelerator.device.type == "cpu")

    # DDP fails on a sparse embedding that a step leaves unused, so GradientSync takes those.
    sparse_ids = set()
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            weight = layer.weight
            weight.data = weight.data.to(accelerator.device)
            dist.broadcast(weight.data, src=0)  # As DDP does at its start.
            sparse_ids.add(id(weight))

    ignored = [f"model.{name}" for name in ignored_by_ddp(module.model)]
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if id(parameter) in sparse_ids:
            ignored.append(name)
        if parameter.requires_grad and id(parameter) not in sparse_ids:
            module.ids_left_to_ddp.add(id(parameter))
        else:
            module.outside_ddp.append(parameter)
    set_ddp_ignored(module, ignored)
