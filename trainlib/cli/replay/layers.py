"""Each layer's gradient norm, and the size of its update against its weights."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from trainlib.distributed.fsdp import full_tensor
from trainlib.distributed.unwrapping import plain_name


class Layers:
    """A layer is a module with parameters of its own that train. Use it on all processes."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # These hold a norm for each parameter's name.
        self._weights: dict[str, float] = {}
        self._updates: dict[str, float] = {}
        self._gradients: dict[str, float] = {}
        self._unclaimed: dict[str, float] = {}  # The gradients for the next optimizer that steps.
        self._has_stepped = False

    def _parameters(self) -> dict[str, Tensor]:
        named = self._model.named_parameters()
        return {plain_name(name): each for name, each in named if each.requires_grad}

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Around the step."""
        before = {name: _on_host(each).clone() for name, each in self._parameters().items()}
        self._weights = {name: _norm(weights) for name, weights in before.items()}
        with register_optimizer_step_post_hook(self._claim):
            yield
        for name, parameter in self._parameters().items():
            if name in before:
                self._updates[name] = _norm(_on_host(parameter) - before[name])

    def note_gradients(self) -> None:
        """Call it when they are synced and not yet clipped. A closure's later ones do not count."""
        if self._has_stepped:
            self._unclaimed, self._has_stepped = {}, False
        for name, parameter in self._parameters().items():
            if parameter.grad is not None:
                self._unclaimed.setdefault(name, _norm(_on_host(parameter.grad)))

    def _claim(self, optimizer: Optimizer, *_: object) -> None:
        """Where a step makes several updates, a layer's gradient is that of its own update."""
        self._has_stepped = True
        held = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for name, parameter in self._parameters().items():
            if id(parameter) in held and name in self._unclaimed:
                self._gradients.setdefault(name, self._unclaimed[name])

    def rows(self) -> list[dict[str, Any]]:
        layers = defaultdict(list)
        for name in self._weights:
            layers[name.rpartition(".")[0] or name].append(name)
        gradients, rows = self._unclaimed | self._gradients, []
        for layer, names in layers.items():
            weights, update = _joined(self._weights, names), _joined(self._updates, names)
            rows.append(
                {
                    "name": layer,
                    "grad_norm": _joined(gradients, names),
                    "weight_norm": weights,
                    "update_norm": update,
                    "update_ratio": update / weights if weights and update is not None else None,
                }
            )
        return rows


def _joined(norms: dict[str, float], names: list[str]) -> float | None:
    known = [norms[name] for name in names if name in norms]
    return math.hypot(*known) if known else None


def _on_host(tensor: Tensor) -> Tensor:
    whole: Tensor = full_tensor(tensor.detach()).cpu()
    return whole.coalesce().values() if whole.is_sparse else whole


def _norm(tensor: Tensor) -> float:
    """In double precision, where the squares of large values do not overflow."""
    return float(torch.linalg.vector_norm(tensor.abs(), dtype=torch.float64))
