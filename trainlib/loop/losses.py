"""What a loss function may return, and the module that calls it.

A result has up to three kinds of values: the loss, other scalars to log ("monitors"), and anything
else, such as predictions ("outputs").
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.distributed.fsdp import bind
from trainlib.distributed.unwrapping import ModelWrapper
from trainlib.errors import UserError, name_some
from trainlib.loop.graph import leaf_tensors

# A step's result has these keys of its own. A monitor with one of these names gets the prefix
# until it is logged, so that it cannot be mistaken for them.
_RESERVED_NAMES = ("items", "skipped", "grad_norm")
MONITOR_PREFIX = "monitor:"


class LossModule(ModelWrapper):
    """A module whose forward is the loss. DDP wraps this one, so the user's model stays plain.

    DDP waits for a backward pass on every process, so it would hang if one process's loss reached
    none of the parameters that it syncs. Such a loss gets `0 * anchor` added to it.

    Attributes:
        unbound_loss: `compute_loss` without the model, for validation to search for generators.
        return_dict: Whether a bare loss is returned as {"loss": loss}.
        joint: `compute_loss` itself, if that is a `JointLoss`.
        anchor: A dummy parameter that DDP syncs, or None without DDP.
        always_anchors: Whether every loss gets the anchor, and not only one that needs it. Under
            DDP that is the rule, except on CPUs with `find_unused_parameters`.
        ids_left_to_ddp: The ids of the parameters that DDP syncs.
        outside_ddp: The other parameters: sparse embeddings, and those frozen when DDP was built.
    """

    def __init__(
        self, model: nn.Module, compute_loss: Callable[..., Any], *, return_dict: bool
    ) -> None:
        super().__init__(model)
        self.compute_loss = bind(compute_loss, model)
        self.unbound_loss = partial(compute_loss)  # A bare module would become a submodule.
        self.return_dict = return_dict
        # `prepare_model` sets the rest.
        self.joint: Any = None
        self.anchor: nn.Parameter | None = None
        self.always_anchors = False
        self.ids_left_to_ddp: set[int] = set()
        self.outside_ddp: list[nn.Parameter] = []

    def forward(self, batch: Any) -> Any:
        """Return the result of `compute_loss`: as a dict under DDP or with `return_dict`."""
        result = self.compute_loss(batch)
        if self.anchor is not None and torch.is_grad_enabled():
            loss, _, _ = split_result(result)
            if self.always_anchors or not self._reaches_ddp(loss):
                loss = loss + 0 * self.anchor.sum()
            return {**as_dict(result, "loss"), "loss": loss}
        return as_dict(result, "loss") if self.return_dict else result

    def _reaches_ddp(self, loss: Tensor) -> bool:
        """Return whether the loss gives a gradient to any parameter that DDP syncs."""
        if any(parameter.requires_grad for parameter in self.outside_ddp):
            return any(id(leaf) in self.ids_left_to_ddp for leaf in leaf_tensors(loss))
        return loss.requires_grad  # All trainable parameters are DDP's, so skip the graph walk.


def as_dict(result: Any, name: str) -> dict[Any, Any]:
    """Return a mapping's entries or a dataclass's fields as a new dict, or else {name: result}."""
    if isinstance(result, Tensor):  # The usual case, before the slower checks.
        return {name: result}
    if isinstance(result, (dict, Mapping)):  # `dict` first, since an ABC is slow to check.
        return dict(result)
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return {name: result}


def _term_name(key: object) -> str:
    """Return the name to log a key under: `("smooth", 0)` becomes "smooth/0"."""
    return "/".join(map(str, key)) if isinstance(key, tuple) else str(key)


def sum_losses(losses: Mapping[Any, Any]) -> dict[str, Tensor]:
    """Return named loss terms and their total, "loss", as `compute_loss` may return them.

    Args:
        losses: Each value is a tensor, which is averaged, or a list of tensors, whose means are
            added. The key `("smooth", 0)` becomes "smooth/0", and "loss" becomes "loss/main".
    """
    if not hasattr(losses, "items"):
        raise UserError(
            f"sum_losses takes a mapping, not a {type(losses).__name__}. If the model has no "
            "losses in eval mode, let compute_loss return {} there."
        )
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
    """Split the result of `compute_loss` into the mean loss, the monitors and the outputs."""
    others = as_dict(result, "loss")
    if "loss" not in others:
        raise UserError(
            f"compute_loss returned {name_some(others) or 'an empty mapping'}, but no 'loss'. "
            "Add it, or return sum_losses(terms)."
        )
    loss = others.pop("loss")
    if not isinstance(loss, Tensor):
        raise UserError(
            f"The loss must be a tensor, alone or as a mapping's 'loss', not {type(loss).__name__}."
        )
    monitors, outputs = split_scalars(others) if others else ({}, {})
    if loss.ndim:
        loss = loss.mean()
    return loss, monitors, outputs


def split_scalars(values: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[Any, Any]]:
    """Split values into the scalars (floats and detached 0-d tensors) and all others."""
    scalars: dict[str, Any] = {}
    rest = {}
    for key, value in values.items():
        name = key if type(key) is str else _term_name(key)
        if isinstance(value, Tensor) and value.ndim == 0:
            scalars[name] = value.detach() if value.requires_grad else value
        elif isinstance(value, (int, float, Real)):  # `Real` is for NumPy's, and slow to check.
            scalars[name] = float(value)
        else:
            rest[key] = value
    return scalars, rest


def detached_copy(value: Any) -> Any:
    """Return a detached copy: a tensor may be a parameter or a buffer, which changes later."""
    return value.detach().clone() if isinstance(value, Tensor) else value


def monitors_to_keep(monitors: Mapping[str, Tensor | float]) -> dict[str, Tensor | float]:
    """Return copies of the monitors for a step's result, with a prefix on any reserved name."""
    copies = {}
    for name, value in monitors.items():
        key = MONITOR_PREFIX + name if name in _RESERVED_NAMES else name
        copies[key] = detached_copy(value)
    return copies
