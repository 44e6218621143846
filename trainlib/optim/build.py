"""Build any torch optimizer, with parameter groups."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Adam, AdamW, Optimizer

from trainlib.arguments import check_options, convert, find_class, parameters
from trainlib.distributed.unwrapping import unwrap
from trainlib.errors import SettingError, UserError
from trainlib.optim.adam import shorten_step
from trainlib.optim.combined import Optimizers, watch_frozen
from trainlib.optim.half_weights import refuse_fp16_weights
from trainlib.optim.muon import Muon
from trainlib.optim.param_groups import Entry, add_group, build_groups, sort_parameters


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
    main, others = {"type": type, "lr": lr, **kwargs}, convert(rest or {}, dict, "optimizer.rest")
    has_decay = any(each.get("weight_decay") is not None for each in (main, others))
    entries = sort_parameters(model, options, has_decay=has_decay, has_rest=rest is not None)
    if not any(entry.parameter.requires_grad for entry in entries):
        raise UserError("The model has no trainable parameters.")
    if rest is None:
        return _build(model, entries, main, "optimizer")
    hidden = _build(model, [e for e in entries if e.optimizer == "muon"], main, "optimizer")
    other = _build(model, [e for e in entries if e.optimizer == "rest"], others, "optimizer.rest")
    return Optimizers({"muon": hidden, "rest": other})


def _build(
    model: nn.Module, entries: list[Entry], settings: Mapping[str, Any], section: str
) -> Optimizer:
    """One optimizer. Like `AdamW(model.parameters())`, it holds the frozen parameters too."""
    cls, kwargs = _class_and_arguments(settings, section)
    frozen = {e.names[0]: e.parameter for e in entries if not e.parameter.requires_grad}
    if cls is LBFGS:  # Its history would have a hundred copies of each.
        entries = [entry for entry in entries if entry.parameter.requires_grad]
    default_decay = getattr(parameters(cls)[0].get("weight_decay"), "default", None)
    groups = build_groups(entries, kwargs.get("lr"), kwargs.get("weight_decay"), default_decay)
    if is_fused := cls in (Adam, AdamW) and _can_fuse(entries, kwargs):
        kwargs["fused"] = True
    try:
        optimizer: Optimizer = cls(groups or [{"params": [], "name": "default"}], **kwargs)
    except ValueError as error:
        asks_for_none = "lr" in kwargs and "manual `lr`" in str(error)
        advice = f" To do without, set {section}.lr to null." if asks_for_none else ""
        raise UserError(f"{section}: {str(error).rstrip('.')}.{advice}") from None
    vars(optimizer)["add_param_group"] = partial(add_group, optimizer, model)
    watch_frozen(optimizer, frozen)
    refuse_fp16_weights(optimizer)
    if is_fused and isinstance(optimizer, Adam):
        shorten_step(optimizer, model)
    return optimizer


def _class_and_arguments(settings: Mapping[str, Any], section: str) -> tuple[Any, dict[str, Any]]:
    given = {name: value for name, value in settings.items() if value is not None}
    if "type" not in given:
        raise UserError(f"The setting '{section}.type' is required.")
    cls, lr = given.pop("type"), given.pop("lr", None)
    if not callable(cls) and str(cls).lower() != "muon":
        cls = find_class(str(cls), torch.optim, Optimizer, f"{section}.type")
    if not callable(cls) or cls is getattr(torch.optim, "Muon", None):
        cls = Muon
    accepted, takes_any = parameters(cls)
    key = f"{section}.lr"
    if lr is None and "lr" in accepted:
        lr = accepted["lr"].default
        if lr is accepted["lr"].empty:
            raise SettingError(f"The setting '{key}' is required.", key)
    elif lr is not None and "lr" not in accepted and not takes_any:
        raise SettingError(f"{cls.__name__} has no learning rate. Set {key} to null.", key)
    also = ("type", "lr", "paramwise_options", "rest")
    kwargs = check_options(cls, given, section, supplied=[*list(accepted)[:1], "lr"], also=also)
    return cls, kwargs if lr is None else kwargs | {"lr": convert(lr, float, key)}


def _can_fuse(entries: list[Entry], kwargs: dict[str, Any]) -> bool:
    # Only for Adam: fused SGD fails when a parameter gets its first gradient later than the others.
    trainable = [entry.parameter for entry in entries if entry.parameter.requires_grad]
    # Before torch 2.14, the kernel for MPS does not skip a step in which fp16 has overflowed.
    devices = ("cpu", "cuda", "mps") if torch.__version__ >= "2.14" else ("cpu", "cuda")
    return not kwargs.keys() & {"fused", "foreach", "differentiable"} and all(
        p.is_floating_point() and p.device.type in devices for p in trainable
    )
