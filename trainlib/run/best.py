"""The best validation so far, and its weights."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainlib.checkpoint.encoding import signature
from trainlib.checkpoint.model_weights import check_finite, keys_that_must_be_finite
from trainlib.checkpoint.sharing import MIN_SHARED_BYTES
from trainlib.checkpoint.store import by_step
from trainlib.checkpoint.weight_files import read_weights, write_weights
from trainlib.checkpoint.writer import Writer, host_copy
from trainlib.config.schema import Eval
from trainlib.distributed.collectives import on_main
from trainlib.distributed.fsdp import gather_state, is_shard
from trainlib.distributed.unwrapping import address, plain_name, plain_state_dict, unwrap
from trainlib.errors import RunError, UserError, did_you_mean
from trainlib.loop.hooks import Hooks
from trainlib.recipe.checks import may_have_eval_hooks
from trainlib.recipe.recipe import Recipe
from trainlib.run.summary import Record

Metrics = Mapping[str, float]
StateDict = dict[str, Any]


class Best:
    """Follows `eval.metric` over the validations, and keeps the weights of the best one.

    The weights are part of its state, so a run that goes back to a checkpoint gets them back too.
    A large frozen base is not copied: the best weights share the model's own tensors. If training
    changes one of those after all, its earlier value is read back from the best weights' file.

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
        self._weights: StateDict = {}
        self._shared: dict[str, str] = {}  # The signatures of those that are the model's own.
        self._changing: set[str] = set()  # The keys of frozen weights that had to be read back.
        self._file = Path()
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
                self._scored = {model: (host_copy(self._state_of(model)), self._read_metadata())}

    def _state_of(self, model: nn.Module) -> StateDict:
        return gather_state(self._recipe.base.leave_out(plain_state_dict(model)))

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
        if scored := self._scored.pop(unwrap(model), None):
            self._weights, self.facts = scored
        else:
            state = self._state_of(model)
            frozen = self._frozen_in(model, state)
            self._weights = state | host_copy({k: v for k, v in state.items() if k not in frozen})
            self.facts = self._read_metadata()
        self.share_frozen(model, file)

        def write() -> None:
            check_finite(self._weights, keys_that_must_be_finite(model))
            size = sum(getattr(value, "nbytes", 0) for value in self._weights.values())
            writer.submit("best", partial(write_weights, file, self._weights, self.facts), size)
            if self._shared:  # The next step may change them.
                writer.wait("best")

        on_main(write)

    def _frozen_in(self, model: nn.Module, state: StateDict) -> dict[str, Tensor]:
        """Return the model's frozen weights that `state` has too, if they are worth sharing."""
        frozen = {}
        for name, weight in unwrap(model).named_parameters(remove_duplicate=False):
            key = plain_name(name)
            is_frozen = not (weight.requires_grad or is_shard(weight) or key in self._changing)
            if is_frozen and address(state.get(key)):
                frozen[key] = weight.detach()
        return frozen if sum(each.nbytes for each in frozen.values()) >= MIN_SHARED_BYTES else {}

    def share_frozen(self, model: nn.Module, file: Path) -> None:
        """Drop each copy of a frozen weight that the model has too. `file` must get all weights."""
        self._file = file
        self._shared = {}
        for key, weight in self._frozen_in(model, self._weights).items():
            digest = signature(weight)
            ours = self._weights[key]
            if address(ours) == address(weight) or signature(ours) == digest:
                self._weights[key] = weight
                self._shared[key] = digest

    @property
    def weights(self) -> StateDict:
        """The best weights, on process 0. Empty if there are none."""
        changed = [key for key, old in self._shared.items() if signature(self._weights[key]) != old]
        if changed:
            self._weights |= self._read_back({key: self._shared.pop(key) for key in changed})
            self._changing.update(changed)
        return self._weights

    def _read_back(self, signatures: Mapping[str, str]) -> StateDict:
        """Return the tensors with these signatures, from the best weights' file or a checkpoint."""
        checkpoints = by_step(self._file.with_name("checkpoints")).values()
        for source in [self._file, *reversed(checkpoints)]:
            with suppress(UserError, RunError, KeyError):
                state = read_weights(source).state
                if all(signature(state[key]) == digest for key, digest in signatures.items()):
                    return {key: state[key].clone() for key in signatures}
        raise RunError(f"{self._file} is gone or damaged. To restore it, run the command again.")

    @property
    def out_of_patience(self) -> bool:
        """Whether `eval.patience` validations in a row have brought no new best."""
        return self.patience is not None and self.stale >= self.patience

    def state_dict(self) -> StateDict:
        """Return the weights under their own keys, so that their file loads into a model."""
        notes = {name: getattr(self, name) for name in ("record", "last", "facts", "stale")}
        return {**self.weights, "#notes": notes}

    def load_state_dict(self, state: StateDict) -> None:
        self._weights = dict(state)
        self._shared = {}
        vars(self).update(self._weights.pop("#notes"))
