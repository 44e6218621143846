"""The best validation so far, and its weights."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainlib.checkpoint.model_weights import check_finite, keys_that_must_be_finite
from trainlib.checkpoint.weight_files import write_weights
from trainlib.checkpoint.writer import Writer
from trainlib.config.schema import Eval
from trainlib.distributed.collectives import on_main
from trainlib.distributed.fsdp import gather_state
from trainlib.distributed.unwrapping import address, plain_state_dict, unwrap
from trainlib.errors import UserError, did_you_mean
from trainlib.loop.hooks import Hooks
from trainlib.recipe.checks import may_have_eval_hooks
from trainlib.recipe.recipe import Recipe
from trainlib.run.summary import Record
from trainlib.transfers import wait_for_copies

Metrics = Mapping[str, float]
StateDict = dict[str, Any]


def host_copy(state: Mapping[str, Any]) -> StateDict:
    """Copy a state dict to the CPU. Tied weights stay tied, so they take their space once."""
    copies: dict[tuple[object, ...], Tensor] = {}

    def copy(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return deepcopy(value)
        if address(value) is None:  # It is sparse or empty.
            return value.to("cpu", copy=True)
        view = address(value), value.shape, value.stride(), value.dtype
        if view not in copies:
            copies[view] = value.to("cpu", copy=True, non_blocking=value.is_cuda)
        return copies[view]

    copied = {key: copy(value) for key, value in state.items()}
    wait_for_copies(value for value in state.values() if isinstance(value, Tensor))
    return copied


class Best:
    """Follows `eval.metric` over the validations, and keeps the weights of the best one.

    The weights are part of its state, so a run that goes back to a checkpoint gets them back too.

    Args:
        cfg: The settings of validation.
        recipe: The run's recipe.
        read_metadata: Returns what is stored beside the model's present weights.
    """

    def __init__(self, cfg: Eval, recipe: Recipe, read_metadata: Callable[[], Record]) -> None:
        self._recipe = recipe
        self._read_metadata = read_metadata
        self.metric = cfg.metric.removeprefix("val/")
        self.goal = cfg.goal
        self.patience = cfg.patience
        self.weights: StateDict = {}
        # Checkpoints store the next four under these names.
        self.record: Record | None = None  # The best validation's "step", "value" and "metrics".
        self.last: dict[str, float] = {}  # The metrics of the latest validation.
        self.facts: Record = {}  # The metadata of the best weights.
        self.stale = 0  # The number of validations since the best one.
        # The model that is being validated, with a copy of its weights and their metadata.
        self._scored: dict[nn.Module, tuple[StateDict, Record]] = {}

    def value_in(self, metrics: Metrics) -> float:
        """Return the value of `eval.metric`, or raise if a validation has not given it."""
        if self.metric not in metrics:
            hint = did_you_mean(self.metric, metrics)
            raise UserError(f"eval.metric '{self.metric}' is not among the results. {hint}")
        return metrics[self.metric]

    def check(
        self, evaluate: Callable[..., Metrics], compute_metrics: Callable[..., Metrics] | None
    ) -> None:
        """Before training, raise if a validation does not give `eval.metric`.

        It tries one batch. Only if that lacks the metric does it try the whole split.
        """
        recipe = self._recipe
        if may_have_eval_hooks(recipe.build_hooks(recipe.model), recipe.code):
            return  # A hook may give the metric, or would count this batch in its first result.

        def try_metrics(*arguments: Any) -> Metrics:
            assert compute_metrics
            with suppress(Exception):  # One batch can be too few for a metric such as an AUC.
                return compute_metrics(*arguments)
            return {}

        first_batch = evaluate(max_batches=1, compute_metrics=compute_metrics and try_metrics)
        if self.metric not in first_batch:
            self.value_in(evaluate())

    def watch(self, hooks: Hooks) -> None:
        """Copy the weights as they are scored, if an "eval:after" hook might swap them out."""

        @hooks.on("eval:ready")
        def copy_scored_weights(model: nn.Module) -> None:
            if hooks.has("eval:after"):
                self._scored = {model: self._copy_weights(model)}

    def _copy_weights(self, model: nn.Module) -> tuple[StateDict, Record]:
        return host_copy(gather_state(plain_state_dict(model))), self._read_metadata()

    def update(self, metrics: Metrics, step: int) -> bool:
        """Record a validation, and return whether it is the best so far. NaN never is."""
        value = self.value_in(metrics)
        sign = 1 if self.goal == "max" else -1
        self.last = {f"val/{name}": metric for name, metric in metrics.items()}
        if math.isnan(value) or (self.record and sign * value <= sign * self.record["value"]):
            self.stale += 1
            self._scored = {}
            return False
        self.record = {"step": step, "value": value, "metrics": self.last}
        self.stale = 0
        return True

    def keep_weights(self, model: nn.Module, file: Path, writer: Writer) -> None:
        """Keep the weights that were just scored, and write them. Call it on all processes."""
        scored = self._scored.pop(unwrap(model), None)
        self.weights, self.facts = scored or self._copy_weights(model)

        def write() -> None:
            check_finite(self.weights, keys_that_must_be_finite(model))
            size = sum(getattr(value, "nbytes", 0) for value in self.weights.values())
            writer.submit("best", partial(write_weights, file, self.weights, self.facts), size)

        on_main(write)

    @property
    def out_of_patience(self) -> bool:
        """Whether `eval.patience` validations in a row have brought no new best."""
        return self.patience is not None and self.stale >= self.patience

    def state_dict(self) -> StateDict:
        """Return the weights under their own keys, so that their file loads into a model."""
        notes = {name: getattr(self, name) for name in ("record", "last", "facts", "stale")}
        return {**self.weights, "#notes": notes}

    def load_state_dict(self, state: StateDict) -> None:
        self.weights = dict(state)
        vars(self).update(self.weights.pop("#notes"))
