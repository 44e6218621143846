"""Wrap a model and its loss for DDP, autocast and `torch.compile`."""

import copy
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import TorchDynamoPlugin
from torch import nn

from trainlib.distributed.fsdp import is_sharded
from trainlib.internals.layers import have_ddp_ignore
from trainlib.internals.modules import ignored_by_ddp
from trainlib.loop.compile import compile_setting, compiled
from trainlib.loop.joint_loss import JointLoss
from trainlib.loop.losses import LossModule
from trainlib.loop.train_mode import wake_trained_parts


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
        model: The plain model. It stays plain, so go on using it to save and to predict.
        compute_loss: `compute_loss(model, batch)` returns the mean loss, or a mapping with "loss".
            The mapping's other scalars (monitors) are averaged and logged too.
        accelerator: The `Accelerator` of this process.
        compile: True, or the name of a mode or a backend of `torch.compile`.
            False leaves the choice to the launcher.
        return_dict: Always return a dict with "loss", also if `compute_loss` gives a bare tensor.

    Returns:
        A module for the step. Calling it with a batch computes `compute_loss(model, batch)`.
    """
    wake_trained_parts(model)
    uses_ddp = accelerator.num_processes > 1 and not is_sharded(model)
    joint = copy.copy(compute_loss) if isinstance(compute_loss, JointLoss) else None
    module = LossModule(model, joint or compute_loss, return_dict=return_dict)
    module.joint = joint
    if uses_ddp:
        _set_up_for_ddp(module, accelerator)
    if compile := compile_setting(compile, accelerator):
        if joint:  # Between its two parts, the processes exchange their features.
            joint.features, joint.is_compiled = compiled(joint.features, model, compile), True
        else:
            module.compute_loss = compiled(module.compute_loss, model, compile)
    if accelerator.num_processes > 1 and not uses_ddp:
        return module
    with patch.object(accelerator.state, "dynamo_plugin", TorchDynamoPlugin(backend="no")):
        prepared: nn.Module = accelerator.prepare_model(module)  # It would compile a second time.
    return prepared


def _set_up_for_ddp(module: LossModule, accelerator: Accelerator) -> None:
    module.anchor = nn.Parameter(torch.zeros(1))
    # Where DDP looks for unused parameters on CPUs, the anchor stays unused, or DDP would warn that
    # nothing is. On GPUs an unused parameter would cost a wait for the device at every step.
    finds_unused = getattr(accelerator.ddp_handler, "find_unused_parameters", False)
    module.always_anchors = not (finds_unused and accelerator.device.type == "cpu")

    # DDP fails on a sparse embedding that a step leaves unused, so GradientSync takes those.
    embeddings = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    sparse = {
        id(embedding.weight): embedding.weight for embedding in embeddings if embedding.sparse
    }
    for weight in sparse.values():
        weight.data = weight.data.to(accelerator.device)
        dist.broadcast(weight.data, src=0)  # As DDP does at its start.
    named = list(module.named_parameters(remove_duplicate=False))
    ignored = [f"model.{name}" for name in ignored_by_ddp(module.model)]
    have_ddp_ignore(module, ignored + [name for name, p in named if id(p) in sparse])
    module.ids_left_to_ddp = {id(p) for _, p in named if p.requires_grad} - sparse.keys()
    module.outside_ddp = [p for _, p in named if id(p) not in module.ids_left_to_ddp]
