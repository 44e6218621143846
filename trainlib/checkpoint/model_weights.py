"""Load a state dict into a model, report what does not fit, and check that weights are finite."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.distributed.fsdp import local_tensor, shard_like
from trainlib.distributed.unwrapping import address, plain_name, plain_state_dict, unwrap
from trainlib.errors import Diverged, UserError, name_some
from trainlib.internals.modules import own_buffers

_LOAD_A_PART = (
    "If only a part of them is meant, load it in build_model, under the name that it has in the "
    'file: tl.load_weights(nn.ModuleDict({"encoder": model.backbone}), FILE, strict=False).'
)


@dataclass(frozen=True)
class LoadReport:
    """Keys by their fate. The missing and the mis-shaped keep the values that they had."""

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    misshaped: list[str]

    def __str__(self) -> str:
        odd = {"missing": self.missing, "unexpected": self.unexpected, "mis-shaped": self.misshaped}
        return "; ".join(f"{kind}: {name_some(keys)}" for kind, keys in odd.items() if keys)


def fit_weights(
    model: nn.Module, state: dict[str, Any], source: Path, *, strict: bool
) -> LoadReport:
    model = unwrap(model)
    own = plain_state_dict(model)
    state = _without_prefix({plain_name(str(key)): value for key, value in state.items()}, own)
    reshaped = _buffers_to_reshape(model, state, strict=strict)
    own |= {key: state[key] for key in reshaped}
    fitting = {k: v for k, v in state.items() if k in own and _shape(own[k]) in (None, _shape(v))}
    # Others store a tied weight under one of its names, and old files have no batch counters.
    tied = {address(own[key]) for key in fitting} - {None}
    absent = [key for key in own if key not in state and not key.endswith("num_batches_tracked")]
    report = LoadReport(
        loaded=list(fitting),
        missing=[key for key in absent if address(own[key]) not in tied],
        unexpected=[key for key in state if key not in own],
        misshaped=[key for key in state if key in own and key not in fitting],
    )
    if strict and str(report):
        advice = ""
        if fitting and report.unexpected and not (report.missing or report.misshaped):
            advice = " If it makes a buffer as it runs, register that as None from the start."
        raise UserError(f"The weights in {source} do not fit this model ({report}).{advice}")
    if (report.missing or report.misshaped) and _is_mostly_unused(state, report):
        extent = "are mostly of no use to" if fitting else "have nothing in common with"
        raise UserError(f"The weights in {source} {extent} this model ({report}). {_LOAD_A_PART}")
    for key, (module, leaf) in reshaped.items():
        like = next(
            (t for t in (getattr(module, leaf), *model.parameters()) if t is not None), None
        )
        device = "cpu" if like is None else like.device
        setattr(module, leaf, torch.empty_like(state[key], device=device))
    target = model.state_dict()  # It has the real keys, and the versions that some layers ask for.
    for key in list(target):
        if plain_name(key) in fitting:
            target[key] = shard_like(fitting[plain_name(key)], target[key])
        else:
            del target[key]
    model.load_state_dict(target, strict=False)
    return report


def _without_prefix(state: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Drop DDP's "module.", or a start that all keys share, if more of them are the model's so."""
    first = next(iter(state), "")
    starts = [first[: index + 1] for index, sign in enumerate(first) if sign == "."]
    prefixes = ["", "module.", *(s for s in starts if all(key.startswith(s) for key in state))]
    best = max(prefixes, key=lambda prefix: sum(key.removeprefix(prefix) in own for key in state))
    return {key.removeprefix(best): value for key, value in state.items()}


def _is_mostly_unused(state: Mapping[str, Any], report: LoadReport) -> bool:
    """By tensors, or by numbers. Those leave out the mis-shaped, since a head can be very large."""
    sizes = {key: value.numel() for key, value in state.items() if isinstance(value, Tensor)}
    unknown = sum(sizes.get(key, 0) for key in report.unexpected)
    return 2 * len(report.loaded) < max(len(state), 1) or 2 * unknown > sum(sizes.values())


def _buffers_to_reshape(
    model: nn.Module, state: Mapping[str, Any], *, strict: bool
) -> dict[str, tuple[nn.Module, str]]:
    """Buffers that took another shape as the saved model ran, each with its module and its name.

    Unless it must be the same model, only those count that are still None or empty.
    """
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if hasattr(module, "track_running_stats"):  # A norm layer's shapes are settings.
            continue
        for leaf, buffer in own_buffers(module).items():
            key = plain_name(f"{path}.{leaf}".lstrip("."))
            is_lazy = buffer is not None and nn.parameter.is_lazy(buffer)
            if is_lazy or not isinstance(state.get(key), Tensor):
                continue
            is_blank = buffer is None or not buffer.numel()
            if _shape(buffer) != state[key].shape and (strict or is_blank):
                found[key] = module, leaf
    return found


def _shape(value: Any) -> tuple[int, ...] | None:
    """None for what has no shape to compare: extra state, and the tensors of lazy layers."""
    is_known = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return tuple(value.shape) if is_known else None


def must_be_finite(model: nn.Module) -> list[str]:
    """Other buffers and frozen parameters are left out: a mask may well hold infinities."""
    model = unwrap(model)
    names = [name for name, p in model.named_parameters() if p.requires_grad]
    names += [n for n, _ in model.named_buffers() if n.endswith(("running_mean", "running_var"))]
    return [plain_name(name) for name in names]


def check_finite(state: Mapping[str, Any], keys: list[str]) -> None:
    tensors = {key: local_tensor(state[key]) for key in keys if key in state}
    # A sum is much faster than the test of each value, but it can overflow by itself.
    if bad := [k for k, t in tensors.items() if not (t.sum().isfinite() or t.isfinite().all())]:
        raise Diverged(
            f"Not saving weights that are no longer finite: {name_some(bad)}. Try a lower lr."
        )
