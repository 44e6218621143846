"""The best validation so far, and its weights."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from trainlib.config.schema import Eval
from trainlib.distributed.fsdp import gather_state
from trainlib.distributed.unwrapping import address, plain_state_dict
from trainlib.errors import UserError, did_you_mean
from trainlib.loop.hooks import Hooks
from trainlib.transfers import wait_for_copies


def host_copy(state: Mapping[str, Any]) -> dict[str, Any]:
    """Tied weights stay tied, so that they take their memory, and a checkpoint's space, once."""
    copies: dict[Any, Tensor] = {}

    def copy(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return deepcopy(value)
        if (start := address(value)) is None:
            return value.to("cpu", copy=True)
        if (place := (start, value.shape, value.stride(), value.dtype)) not in copies:
            copies[place] = value.to("cpu", copy=True, non_blocking=value.is_cuda)
        return copies[place]

    copied = {key: copy(value) for key, value in state.items()}
    wait_for_copies(value for value in state.values() if isinstance(value, Tensor))
    return copied


class Best:
    """Follows one metric. The weights are part of its state, so a rewound run gets them back."""

    def __init__(self, cfg: Eval, read_facts: Callable[[], dict[str, Any]]) -> None:
        self._read_facts = read_facts  # Those that are stored with weights.
        self.metric = cfg.metric.removeprefix("val/")
        self.goal, self.patience = cfg.goal, cfg.patience
        self.record: dict[str, Any] | None = None  # "step", "value" and "metrics".
        self.last: dict[str, float] = {}
        self.weights: dict[str, Any] = {}
        self.facts: dict[str, Any] = {}
        self.stale = 0  # Validations since the best one.
        self._scored: tuple[nn.Module, dict[str, Any], dict[str, Any]] | None = None

    def value_in(self, metrics: Mapping[str, float]) -> float:
        if self.metric not in metrics:
            hint = did_you_mean(self.metric, metrics)
            raise UserError(f"eval.metric '{self.metric}' is not among the results. {hint}")
        return metrics[self.metric]

    def check(self, evaluate: Callable[..., Mapping[str, float]], compute_metrics: Any) -> None:
        """Refuse a metric that a validation does not give. One batch usually shows it."""

        def leniently(*arguments: Any) -> Any:
            with suppress(Exception):  # One batch can be too few for it, as for an AUC.
                return compute_metrics(*arguments)
            return {}

        first = evaluate(max_batches=1, compute_metrics=compute_metrics and leniently)
        if self.metric not in first:
            self.value_in(evaluate())

    def watch(self, hooks: Hooks) -> None:
        """See that the weights are kept as they are scored."""

        @hooks.on("eval:ready")
        def hold_scored(model: nn.Module) -> None:
            if hooks.has("eval:after"):  # Those may swap the weights again.
                state = host_copy(gather_state(plain_state_dict(model)))
                self._scored = model, state, self._read_facts()

    def update(self, metrics: Mapping[str, float], step: int) -> bool:
        """Note a validation. Returns whether it is the best so far."""
        value, sign = self.value_in(metrics), 1 if self.goal == "max" else -1
        self.last = {f"val/{name}": figure for name, figure in metrics.items()}
        if math.isnan(value) or (self.record and sign * value <= sign * self.record["value"]):
            self.stale += 1
            return False
        self.record, self.stale = {"step": step, "value": value, "metrics": self.last}, 0
        return True

    def take_scored(self, model: nn.Module) -> tuple[dict[str, Any], dict[str, Any]] | None:
        scored, self._scored = self._scored, None
        return scored[1:] if scored and scored[0] is model else None

    def keep(self, state: Mapping[str, Any], facts: dict[str, Any]) -> None:
        self.weights, self.facts = host_copy(state), facts

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.stale >= self.patience

    def state_dict(self) -> dict[str, Any]:
        """The weights keep their own keys, so that the checkpoint's file of them loads as it is."""
        notes = {name: getattr(self, name) for name in ("record", "last", "facts", "stale")}
        return {**self.weights, "#notes": notes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights = dict(state)
        vars(self).update(self.weights.pop("#notes"))
