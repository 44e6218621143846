"""What a loss function may return."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from trainlib.errors import UserError, name_some


def _term_name(key: Any) -> str:
    return "/".join(map(str, key)) if isinstance(key, tuple) else str(key)


def sum_losses(losses: Mapping[Any, Any]) -> dict[str, Tensor]:
    """Named terms and their total, "loss", from tensors (averaged) and lists of them (means added).

    The key `("smooth", 0)` becomes "smooth/0". A term that is itself named "loss" becomes
    "loss/main".
    """
    terms: dict[str, Tensor] = {}
    for key, value in losses.items():
        name = "loss/main" if key == "loss" else _term_name(key)
        parts = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(part, Tensor) for part in parts):
            raise TypeError(f"The loss {key!r} is neither a tensor nor a list of tensors.")
        if name in terms:
            raise UserError(f"Two loss terms are both named '{name}'.")
        terms[name] = sum((part.mean() for part in parts), torch.zeros(()))
    if not terms:
        raise UserError("sum_losses got no terms.")
    return {**terms, "loss": sum(terms.values(), torch.zeros(()))}


def split_result(result: Any) -> tuple[Tensor, dict[str, Any], dict[Any, Any]]:
    """The loss as a scalar, the other scalars (monitors, detached), and all else (outputs)."""
    if type(result) is Tensor and not result.ndim:
        return result, {}, {}
    if isinstance(result, Mapping) and "loss" not in result:
        raise UserError(
            f"compute_loss returned {name_some(result) or 'an empty mapping'}, but no 'loss'. "
            "Add it, or return sum_losses(terms)."
        )
    loss = result["loss"] if isinstance(result, Mapping) else result
    if not isinstance(loss, Tensor):
        raise UserError(
            f"The loss must be a tensor, alone or as a mapping's 'loss', not {type(loss).__name__}."
        )
    monitors, outputs = split_scalars(result) if isinstance(result, Mapping) else ({}, {})
    monitors.pop("loss", None)
    outputs.pop("loss", None)
    return loss.mean() if loss.ndim else loss, monitors, outputs


def split_scalars(values: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[Any, Any]]:
    """Numbers and tensors with no dimension, detached, and the rest as it is."""
    scalars: dict[str, Any] = {}
    rest = {}
    for key, value in values.items():
        if isinstance(value, Tensor) and value.ndim == 0:
            scalars[_term_name(key)] = value.detach()
        elif isinstance(value, Real):
            scalars[_term_name(key)] = float(value)
        else:
            rest[key] = value
    return scalars, rest
