"""Build any torch optimizer, with parameter groups."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from trainlib.arguments import check_options, convert, find_class, parameters
from trainlib.distributed.unwrapping import unwrap
from trainlib.errors import SettingError, UserError, name_some
from trainlib.optim.adam import shorten_step
from trainlib.optim.combined import Optimizers
from trainlib.optim.muon import Muon
from trainlib.optim.param_groups import Entry, Group, build_groups, sort_parameters
from trainlib.optim.thawing import Latecomers

_TORCHS_MUON = getattr(torch.optim, "Muon", None)  # It came with torch 2.9.


@dataclass
class _Settings:
    """The checked settings of one optimizer."""

    section: str
    cls: Callable[..., Optimizer]
    lr: float | None
    kwargs: dict[str, Any]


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

    Build it before `prepare_model`. It needs no `accelerator.prepare`.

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
    parts = {"muon": _check("optimizer", type, lr, kwargs)}
    if rest is not None:
        others = dict(convert(rest, dict, "optimizer.rest"))
        if "type" not in others:
            raise UserError("The setting 'optimizer.rest.type' is required.")
        kind, rate = others.pop("type"), others.pop("lr", None)
        parts["rest"] = _check("optimizer.rest", kind, rate, others)
    options = convert(paramwise_options or {}, dict, "optimizer.paramwise_options")
    has_decay = any("weight_decay" in part.kwargs for part in parts.values())
    entries = sort_parameters(model, options, has_decay=has_decay, has_rest=rest is not None)
    if not any(entry.parameter.requires_grad for entry in entries):
        raise UserError("The model has no trainable parameters.")
    if rest is None:
        return _build(parts["muon"], model, entries)
    return Optimizers(
        {
            name: _build(part, model, [entry for entry in entries if entry.optimizer == name])
            for name, part in parts.items()
        }
    )


def _check(section: str, cls: Any, lr: Any, kwargs: dict[str, Any]) -> _Settings:
    if cls is _TORCHS_MUON or str(cls).lower() == "muon":
        cls = Muon
    if not callable(cls):
        cls = find_class(str(cls), torch.optim, Optimizer, f"{section}.type")
    accepted, takes_any = parameters(cls)
    key = f"{section}.lr"
    if lr is None and "lr" in accepted:
        lr = accepted["lr"].default
        if lr is accepted["lr"].empty:
            raise SettingError(f"The setting '{key}' is required.", key)
    elif lr is not None and "lr" not in accepted and not takes_any:
        raise SettingError(f"{cls.__name__} has no learning rate. Set {key} to null.", key)
    given = {name: value for name, value in kwargs.items() if value is not None}
    also = ("type", "lr", "paramwise_options", "rest")
    checked = check_options(cls, given, section, supplied=[*list(accepted)[:1], "lr"], also=also)
    return _Settings(section, cls, None if lr is None else convert(lr, float, key), checked)


def _build(settings: _Settings, model: nn.Module, entries: list[Entry]) -> Optimizer:
    cls, kwargs = settings.cls, dict(settings.kwargs)
    default_decay = getattr(parameters(cls)[0].get("weight_decay"), "default", None)
    groups = build_groups(entries, settings.lr, kwargs.get("weight_decay"), default_decay)
    if cls in (Muon, _TORCHS_MUON):
        cls = _muon_for(entries, kwargs)
    is_fused = cls in (torch.optim.Adam, torch.optim.AdamW) and _can_fuse(entries, kwargs)
    if is_fused:
        kwargs["fused"] = True
    if settings.lr is not None:
        kwargs["lr"] = settings.lr
    # Beside another optimizer, one may start with nothing that trains.
    present = [group for group in groups if group.trainable] or groups[:1] or [Group("default", {})]
    given = [{"params": g.trainable[:], "name": g.name, **g.settings} for g in present]
    try:
        optimizer = cls(given, **kwargs)
    except ValueError as error:
        asks_for_none = settings.lr is not None and "manual `lr`" in str(error)
        advice = f" To do without, set {settings.section}.lr to null." if asks_for_none else ""
        raise UserError(f"{settings.section}: {str(error).rstrip('.')}.{advice}") from None
    Latecomers(optimizer, model, groups)
    if is_fused:
        shorten_step(cast(torch.optim.Adam, optimizer), model)
    return optimizer


def _muon_for(entries: list[Entry], kwargs: dict[str, Any]) -> Callable[..., Optimizer]:
    """torch's own, where that can do the job."""
    trainable = [entry for entry in entries if entry.parameter.requires_grad]
    if vectors := [entry.names[0] for entry in trainable if entry.parameter.ndim < 2]:
        raise UserError(
            f"Muon takes only matrices and kernels, and not {name_some(vectors, 3)}. Leave those "
            "to another optimizer, as in optimizer.rest: {type: AdamW, lr: 3e-3}."
        )
    needs_ours = "ns_dtype" in kwargs or any(entry.parameter.ndim > 2 for entry in entries)
    return Muon if needs_ours else _TORCHS_MUON or Muon


def _can_fuse(entries: list[Entry], kwargs: dict[str, Any]) -> bool:
    # Only for Adam: fused SGD fails when a parameter gets its first gradient later than the others.
    trainable = [entry.parameter for entry in entries if entry.parameter.requires_grad]
    return not kwargs.keys() & {"fused", "foreach", "differentiable"} and all(
        p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in trainable
    )
