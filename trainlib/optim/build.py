"""Build any torch optimizer, with parameter groups."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainlib.arguments import check_options, convert, find_class, parameters
from trainlib.distributed.unwrapping import unwrap
from trainlib.errors import UserError
from trainlib.optim.param_groups import build_groups


def build_optimizer(
    model: nn.Module,
    *,
    type: str | Callable[..., Optimizer],
    lr: float,
    paramwise_options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Optimizer:
    """An optimizer for the model's trainable parameters. Build it before `prepare_model`.

    `type` is a `torch.optim` name in any letter case, an import path or a class; `kwargs` go to it.
    `paramwise_options` takes `bias_lr_mult`, `bias_decay_mult`, `norm_decay_mult`,
    `embedding_decay_mult`, `layer_decay`, `layers` and `rules`: see docs/optimization.md.
    """
    model = unwrap(model)
    if not callable(type):
        type = find_class(str(type), torch.optim, Optimizer, "optimizer.type")
    assert callable(type)
    accepted = list(parameters(type)[0])
    lr = convert(lr, float, "optimizer.lr")
    given = {name: value for name, value in kwargs.items() if value is not None}
    also = ("type", "lr", "paramwise_options")
    kwargs = check_options(type, given, "optimizer", supplied=[*accepted[:1], "lr"], also=also)
    options = convert(paramwise_options or {}, dict, "optimizer.paramwise_options")
    groups = build_groups(model, lr, kwargs.get("weight_decay"), options)
    if not groups:
        raise UserError("The model has no trainable parameters.")
    if type in (torch.optim.Adam, torch.optim.AdamW) and _can_fuse(groups, kwargs):
        kwargs["fused"] = True
    try:
        return type(groups, lr=lr, **kwargs)
    except ValueError as error:
        raise UserError(f"optimizer: {error}") from None


def _can_fuse(groups: list[dict[str, Any]], kwargs: dict[str, Any]) -> bool:
    # Only for Adam: fused SGD fails when a parameter gets its first gradient later than the others.
    return not kwargs.keys() & {"fused", "foreach", "differentiable"} and all(
        p.is_floating_point() and p.device.type in ("cpu", "cuda")
        for group in groups
        for _, p in group["params"]
    )
