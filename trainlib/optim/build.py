"""Build any torch optimizer, with parameter groups."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import Parameter
from typing import Any, cast

import torch
from torch import nn
from torch.optim import LBFGS, Adam, AdamW, Optimizer

from trainlib.arguments import check_options, convert, find_class, parameters
from trainlib.distributed.unwrapping import unwrap
from trainlib.errors import SettingError, UserError
from trainlib.optim.adam import install_fast_step
from trainlib.optim.combined import Optimizers
from trainlib.optim.half_weights import refuse_fp16_weights
from trainlib.optim.muon import Muon
from trainlib.optim.param_groups import ParamSettings, build_groups, resolve_paramwise_options
from trainlib.optim.thawing import add_or_move_group, watch_frozen

OptimizerClass = Callable[..., Optimizer]


def build_optimizer(
    model: nn.Module,
    *,
    type: str | Callable[..., Optimizer],
    lr: float | None,
    paramwise_options: Mapping[str, Any] | None = None,
    rest: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Optimizer:
    """Build an optimizer for a model's parameters, also for those that are thawed later.

    Build it before `prepare_model`. With `train_one_epoch` it needs no `accelerator.prepare`.

    Args:
        model: The model to train.
        type: A `torch.optim` name in any letter case, an import path or a class.
        lr: The learning rate. With None, the class uses its own default.
        paramwise_options: Rates, decays and freezing by parameter: see docs/optimization.md.
        rest: A second optimizer, such as `{"type": "AdamW", "lr": 3e-3}`. `type` then gets only the
            hidden weight matrices, as Muon needs, and this one gets the rest. The result acts as
            one optimizer, and is also a mapping of "muon" and "rest" to the two.
        **kwargs: Passed to the class, such as `weight_decay`.
    """
    model = unwrap(model)
    options = convert(paramwise_options or {}, dict, "optimizer.paramwise_options")
    main_config = {"type": type, "lr": lr, **kwargs}
    rest_config = convert(rest or {}, dict, "optimizer.rest")
    has_decay = any(config.get("weight_decay") is not None for config in (kwargs, rest_config))
    params = resolve_paramwise_options(
        model, options, has_decay=has_decay, has_rest=rest is not None
    )
    if not any(param.is_trainable for param in params):
        raise UserError("The model has no trainable parameters.")
    if rest is None:
        return _build_one(model, params, main_config, "optimizer")

    for_muon = [param for param in params if param.optimizer == "muon"]
    for_rest = [param for param in params if param.optimizer == "rest"]
    return Optimizers(
        {
            "muon": _build_one(model, for_muon, main_config, "optimizer"),
            "rest": _build_one(model, for_rest, rest_config, "optimizer.rest"),
        }
    )


def _build_one(
    model: nn.Module, params: list[ParamSettings], config: Mapping[str, Any], section: str
) -> Optimizer:
    """Build one optimizer. Like `AdamW(model.parameters())`, it holds the frozen parameters too.

    `config` has the type and its arguments, and `section` is its name in error messages.
    """
    given = {name: value for name, value in config.items() if value is not None}
    if "type" not in given:
        raise UserError(f"The setting '{section}.type' is required.")
    cls = _find_optimizer_class(given.pop("type"), section)
    kwargs = _check_arguments(cls, given, section)

    frozen = {param.name: param.tensor for param in params if not param.is_trainable}
    trainable = [param for param in params if param.is_trainable]
    if cls is LBFGS:  # Its history would have a hundred copies of each frozen parameter.
        params = trainable
    groups = build_groups(params, kwargs.get("lr"), kwargs.get("weight_decay"), _default_decay(cls))
    # Only Adam is fused: fused SGD fails when a parameter gets its first gradient after the others.
    is_fused = cls in (Adam, AdamW) and _can_fuse(trainable, kwargs)
    if is_fused:
        kwargs["fused"] = True
    try:
        # With `rest`, one of the two may get no parameters. torch refuses an empty list of groups.
        optimizer = cls(groups or [{"params": [], "name": "default"}], **kwargs)
    except ValueError as error:
        message = f"{section}: {str(error).rstrip('.')}."
        if "manual `lr`" in message:  # By default, transformers' Adafactor refuses an lr.
            message += f" To do without, set {section}.lr to null."
        raise UserError(message) from None

    # Override the method on this instance only, so that the optimizer keeps its class.
    vars(optimizer)["add_param_group"] = partial(add_or_move_group, optimizer, model)
    watch_frozen(optimizer, frozen)
    refuse_fp16_weights(optimizer)
    if is_fused:
        install_fast_step(cast(Adam, optimizer), model)
    return optimizer


def _find_optimizer_class(type: str | OptimizerClass, section: str) -> OptimizerClass:
    """Return the class that `type` is or names. trainlib's Muon takes the place of torch's."""
    if str(type).lower() == "muon":  # torch has one only from version 2.9.
        return Muon
    cls = (
        type if callable(type) else find_class(str(type), torch.optim, Optimizer, f"{section}.type")
    )
    return Muon if cls is getattr(torch.optim, "Muon", None) else cls


def _check_arguments(cls: OptimizerClass, given: dict[str, Any], section: str) -> dict[str, Any]:
    """Return the checked keyword arguments for `cls`. A missing "lr" gets the class's default."""
    accepted, takes_any = parameters(cls)
    lr = given.pop("lr", None)
    key = f"{section}.lr"
    if lr is None and "lr" in accepted:
        lr = accepted["lr"].default
        if lr is Parameter.empty:
            raise SettingError(f"The setting '{key}' is required.", key)
    elif lr is not None and "lr" not in accepted and not takes_any:
        raise SettingError(f"{cls.__name__} has no learning rate. Set {key} to null.", key)
    kwargs = check_options(
        cls,
        given,
        section,
        supplied=[*list(accepted)[:1], "lr"],  # The first argument takes the parameter groups.
        also=("type", "lr", "paramwise_options", "rest"),
    )
    if lr is not None:
        kwargs["lr"] = convert(lr, float, key)
    return kwargs


def _default_decay(cls: OptimizerClass) -> float:
    """Return the default of the class's `weight_decay`, or 0 if it has none."""
    accepted, _ = parameters(cls)
    default = getattr(accepted.get("weight_decay"), "default", None)
    return default if isinstance(default, float) else 0.0


def _can_fuse(trainable: list[ParamSettings], kwargs: Mapping[str, object]) -> bool:
    """Return whether fused Adam supports the parameters, and the user has left the choice open."""
    if kwargs.keys() & {"fused", "foreach", "differentiable"}:
        return False
    # Before torch 2.14, the kernel for MPS does not skip a step in which fp16 has overflowed.
    devices = ("cpu", "cuda", "mps") if torch.__version__ >= "2.14" else ("cpu", "cuda")
    return all(
        param.tensor.is_floating_point() and param.tensor.device.type in devices
        for param in trainable
    )
