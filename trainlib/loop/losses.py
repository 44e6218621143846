"""What a loss function may return, and the module that calls it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.distributed.fsdp import bind
from trainlib.distributed.unwrapping import ModelWrapper
from trainlib.errors import UserError, name_some

# A step's result has these beside the monitors. A monitor of such a name travels under the prefix.
_STEP_FIGURES, MONITOR_PREFIX = ("items", "skipped", "grad_norm"), "monitor:"


class LossModule(ModelWrapper):
    """A module whose forward is the loss. DDP wraps this one, so the user's model stays plain."""

    def __init__(
        self, model: nn.Module, compute_loss: Callable[..., Any], *, return_dict: bool
    ) -> None:
        super().__init__(model)
        self.compute_loss, self.return_dict = bind(compute_loss, model), return_dict
        self.joint: Any = None  # `compute_loss` itself, if that is a JointLoss.
        # For DDP, which waits for a backward pass on every process: a loss that reaches none of its
        # parameters hangs on the anchor. `prepare_model` sets these.
        self.anchor: nn.Parameter | None = None
        self.always_anchors = False
        self.ids_left_to_ddp: set[int] = set()
        self.outside_ddp: list[nn.Parameter] = []

    def forward(self, batch: Any) -> Any:
        result = self.compute_loss(batch)
        if self.anchor is not None and torch.is_grad_enabled():
            loss = split_result(result)[0]
            if self.always_anchors or not self._reaches_ddp(loss):
                loss = loss + 0 * self.anchor.sum()
            return {**as_dict(result, "loss"), "loss": loss}
        return as_dict(result, "loss") if self.return_dict else result

    def _reaches_ddp(self, loss: Tensor) -> bool:
        if any(parameter.requires_grad for parameter in self.outside_ddp):
            return not self.ids_left_to_ddp.isdisjoint(map(id, leaves_of(loss)))
        return loss.requires_grad


def as_dict(result: Any, name: str) -> dict[Any, Any]:
    """The entries of a mapping or the fields of a dataclass, or else the result under that name."""
    if isinstance(result, Tensor):
        return {name: result}
    if isinstance(result, (dict, Mapping)):  # The abstract class alone is slow to ask.
        return dict(result)
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return {name: result}


def _term_name(key: Any) -> str:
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
    """The loss as a scalar, the other scalars (monitors, detached), and all else (outputs)."""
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
    return loss.mean() if loss.ndim else loss, monitors, outputs


def split_eval_result(result: Any) -> tuple[Tensor | None, dict[str, Any], dict[Any, Any]]:
    """In validation there may be no loss: a detector in eval mode returns only what it finds."""
    values = {} if result is None else as_dict(result, "loss")
    if isinstance(result, list | tuple):
        values = {"output": result}
    if values.get("loss") is not None:
        return split_result(values)
    values.pop("loss", None)
    return None, *split_scalars(values)


def split_scalars(values: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[Any, Any]]:
    """Numbers and tensors with no dimension, detached, and the rest as it is."""
    scalars: dict[str, Any] = {}
    rest = {}
    for key, value in values.items():
        name = key if type(key) is str else _term_name(key)
        if isinstance(value, Tensor) and value.ndim == 0:
            scalars[name] = value.detach() if value.requires_grad else value
        elif isinstance(value, (int, float, Real)):
            scalars[name] = float(value)
        else:
            rest[key] = value
    return scalars, rest


def copied(value: Any) -> Any:
    """A scalar as it is now. A tensor may be a parameter or a buffer, which changes later."""
    return value.detach().clone() if isinstance(value, Tensor) else value


def monitors_to_keep(monitors: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of the monitors, for a step's result."""
    figures = {}
    for name, value in monitors.items():
        figures[MONITOR_PREFIX + name if name in _STEP_FIGURES else name] = copied(value)
    return figures


@contextmanager
def muting_gradients(loss: Tensor) -> Iterator[None]:
    """For a pass of weight zero, since NaN times zero is still NaN.

    The parameters are found from the loss: under FSDP they are not those that the model lists.
    """
    with ExitStack() as handles:
        for leaf in leaves_of(loss):
            handles.enter_context(leaf.register_hook(_zeroed))
        yield


def leaves_of(*losses: Tensor) -> list[Tensor]:
    """The tensors that get a gradient from these losses."""
    nodes, pending = set(), [loss.grad_fn for loss in losses]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _zeroed(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)
