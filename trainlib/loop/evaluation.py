"""Validation and prediction: every sample once, on any number of processes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainlib.arguments import parameters
from trainlib.data.batches import GlobalBatch, MicroBatch
from trainlib.data.global_batches import global_batches
from trainlib.data.nested import copy_nest
from trainlib.distributed.collectives import broadcast_buffers, gather
from trainlib.distributed.fsdp import bind, is_sharded
from trainlib.distributed.unwrapping import eval_mode, unwrap
from trainlib.errors import UserError
from trainlib.loop.hooks import Hooks, Injected
from trainlib.loop.joint_loss import JointLoss, join_features
from trainlib.loop.losses import split_eval_result
from trainlib.loop.meters import Means, as_figures, hold, to_floats
from trainlib.loop.model_state import ModelState
from trainlib.loop.outputs import Columns, gather_parts, join, per_sample
from trainlib.loop.predictions import Predictions
from trainlib.loop.streamed_metrics import StreamedMetrics
from trainlib.seeding import keeping_generators


def evaluate(
    model: nn.Module,
    loader: Iterable[Any],
    accelerator: Accelerator,
    *,
    compute_loss: Callable[..., Any] | None = None,
    count_items: Callable[[Any], Any] | None = None,
    predict_fn: Callable[..., Any] | None = None,
    compute_metrics: Callable[..., Mapping[str, Any]] | None = None,
    hooks: Hooks | None = None,
    max_batches: int | None = None,
) -> dict[str, float]:
    """Score a model on every sample once, in eval mode and without gradients.

    The model, with its modes, weights and buffers, and the random generators are left as they were.

    Args:
        model: A plain model, or the result of `prepare_model`.
        loader: A loader from `build_loader`, or a prepared `DataLoader`.
        accelerator: The `Accelerator` of this process.
        compute_loss: As for `prepare_model`, but it may leave out the loss. By default,
            `model(batch)` is called, which suits a prepared model.
        count_items: `count_items(batch)` says how many items, such as tokens, the loss is a mean
            over. By default, the samples are counted.
        predict_fn: `predict_fn(model, batch)` gives the outputs for `compute_metrics`, and is not
            called without that. If it takes `outputs=None`, it gets what `compute_loss` returned
            beside its scalars, and can do without a forward pass of its own.
        compute_metrics: `compute_metrics(means, outputs)` returns further figures by name.
        hooks: The hooks of the eval events. An "eval:after" hook can add to its `metrics`.
        max_batches: Stop after this many global batches.

    Returns:
        The means of the loss and the other scalars over all items, and the further figures. All
        processes get the same.
    """
    hooks, plain = hooks or Hooks(), unwrap(model)
    inner = unwrap(model, keep_loss=True)  # Through DDP, uneven shards would hang.
    loss_fn = bind(compute_loss, plain) if compute_loss else inner
    joint = compute_loss or getattr(inner, "joint", None)
    hooks.shared.update(model=plain, accelerator=accelerator)
    loop = _EvalLoop(
        plain,
        accelerator,
        loss_fn,
        joint if isinstance(joint, JointLoss) else None,
        count_items,
        predict_fn if compute_metrics else None,
        hooks,
        split=getattr(loader, "name", None),
    )
    with _undoing_errors(ModelState(plain, loss_fn, predict_fn), accelerator.device) as found:
        hooks.fire("eval:before", split=loop.split)
        # Weights that a hook has swapped in are for another hook to swap out.
        swapped = found.changed_tensors() if hooks.has("eval:before") else ()
        hooks.fire("eval:ready")
        streamed = StreamedMetrics() if compute_metrics else None
        metrics, outputs = loop.run(loader, max_batches)
        # The last hooks may read what the passes have left, and what they change themselves stays.
        undo = found.plan_undo(keep=swapped)
        found.close()
        if compute_metrics and streamed:
            metrics |= streamed.run(
                lambda: as_figures(compute_metrics(dict(metrics), outputs), "compute_metrics")
            )
        if hooks.has("eval:after"):
            hooks.fire("eval:after", metrics=metrics, split=loop.split)
            metrics = gather(as_figures(metrics, "An eval:after hook"))[0]
        undo()
    return metrics


def predict(
    model: nn.Module,
    loader: Iterable[Any],
    accelerator: Accelerator,
    *,
    predict_fn: Callable[..., Any] | None = None,
) -> Columns:
    """Run a model on every sample once, in eval mode, and leave it as it was.

    Args:
        model: The model. If it comes from `prepare_model`, the plain one inside is used.
        loader: A loader from `build_loader`, or a prepared `DataLoader`.
        accelerator: The `Accelerator` of this process.
        predict_fn: `predict_fn(model, batch)` gives a batch's outputs. By default, `model(batch)`.

    Returns:
        All outputs by name, in dataset order, on every process. Anything but a mapping or a
        dataclass is named "output". Tensors are joined on the CPU, or listed by sample if their
        shapes differ between batches.
    """
    predict_fn = predict_fn or (lambda model, batch: model(batch))
    plain = unwrap(model)
    with _undoing_errors(ModelState(plain, predict_fn), accelerator.device) as found:
        outputs = _EvalLoop(plain, accelerator, predict_fn=predict_fn).run(loader)[1]
        found.restore()
    return outputs


@contextmanager
def _undoing_errors(found: ModelState, device: torch.device) -> Iterator[ModelState]:
    """Keep the generators, and after an error or a stop, put the whole model back."""
    try:
        with found, keeping_generators(device):
            yield found
    except BaseException as error:
        found.restore()
        if "does not require grad" not in str(error):
            raise
        raise UserError(
            "Validation and prediction run without gradients, and this pass needs them. Put its "
            "computation inside `with torch.enable_grad():`."
        ) from error


@dataclass
class _EvalLoop:
    """One pass over a split without gradients."""

    model: nn.Module
    accelerator: Accelerator
    loss_fn: Callable[[Any], Any] | None = None
    joint: JointLoss | None = None  # In place of `loss_fn`.
    count_items: Callable[[Any], Any] | None = None
    predict_fn: Callable[..., Any] | None = None
    hooks: Hooks = field(default_factory=Hooks)
    split: str | None = None

    def __post_init__(self) -> None:
        self._scored: list[tuple[int, tuple[dict[str, Any], float]]] = []
        self._predicted = Predictions()
        self._reuses_outputs = self.predict_fn is not None and _names_outputs(self.predict_fn)

    @torch.no_grad()
    def run(
        self, loader: Iterable[Any], max_batches: int | None = None
    ) -> tuple[dict[str, float], Columns]:
        """The means of the loss and the monitors, and the predictions."""
        broadcast_buffers(self.model)
        batches = global_batches(loader, self.accelerator, purpose="eval")
        with eval_mode(self.model):
            for batch in islice(batches, max_batches):
                self._run_batch(batch)
                self.hooks.fire("eval:between_batches")

        to_floats([figures for _, (figures, _) in self._scored])
        scored, means = _in_dataset_order(self._scored), Means()
        for figures, items in scored:
            means.add(figures, items)
        if self.loss_fn and max_batches is None and not any(items for _, items in scored):
            raise UserError("There is nothing to evaluate: the split has no samples or no items.")
        parts = _in_dataset_order(self._predicted.read())
        if any(part.keys() != parts[0].keys() for part in parts):
            raise UserError("predict must return the same names for every batch.")
        return means.read(), join(parts)

    def _run_batch(self, batch: GlobalBatch) -> None:
        """Fillers run too, since the model may need all processes. They count for nothing."""
        device, waiting = self.accelerator.device, []
        first = batch.micro_batches[0]
        has_no_data = first.dropped and not first.samples and not is_sharded(self.model)
        for micro in () if has_no_data else batch.micro_batches:
            batch.reseed("forward", device, micro)
            data, predict_fn = micro.data_on(device), self.predict_fn
            if self.loss_fn is not None:
                items = micro.count(self.count_items) if self.count_items else micro.samples
                own = copy_nest(data) if self.predict_fn else data  # The loss may change it.
                self.hooks.fire("eval_step:before", batch=own, split=self.split)
                with self.accelerator.autocast():
                    if self.joint is None:
                        result = self.loss_fn(own)
                    else:
                        result = bind(self.joint.features_of, self.model)(own, micro.samples)
                if self.joint is None:
                    loss, monitors, outputs = split_eval_result(result)
                    if predict_fn and self._reuses_outputs:  # The hooks may change their own.
                        predict_fn = partial(predict_fn, outputs=copy_nest(outputs))
                    self._note(micro, own, items, loss, monitors, outputs)
                elif micro.samples:
                    waiting.append((micro, own, items, result))
            if predict_fn is not None:
                batch.reseed("predict", device, micro)
                with self.accelerator.autocast():
                    returned = bind(predict_fn, self.model)(data)
                if micro.samples:
                    self._predicted.add(micro.number, returned, micro.samples)
        if self.joint is not None:
            self._score_jointly(self.joint, batch, waiting)

    def _score_jointly(self, joint: JointLoss, batch: GlobalBatch, waiting: list[Any]) -> None:
        device = self.accelerator.device
        parts = gather_parts({micro.number: features for micro, _, _, features in waiting}, device)
        if not parts:
            return
        whole = join_features(parts)
        batch.reseed("joint", device)
        with self.accelerator.autocast():
            result = bind(joint.loss, self.model)(dict(whole))
        loss, monitors, outputs = split_eval_result(result)
        samples, starts = 0, {}
        for number, part in parts.items():
            starts[number], samples = samples, samples + len(next(iter(part.values())))
        columns = per_sample(whole | outputs, samples)
        for micro, data, items, _ in waiting:  # The hooks get each sample's outputs once.
            own = slice(starts[micro.number], starts[micro.number] + micro.samples)
            self._note(micro, data, items, loss, monitors, {k: v[own] for k, v in columns.items()})

    def _note(
        self,
        micro: MicroBatch,
        data: Any,
        items: float,
        loss: Tensor | None,
        monitors: dict[str, Any],
        outputs: Columns,
    ) -> None:
        if not micro.samples:
            return
        figures = monitors if loss is None else {"loss": loss.detach(), **monitors}
        self._scored.append((micro.number, (hold(figures), items)))
        result = {"loss": loss, "monitors": monitors, "outputs": outputs}
        self.hooks.fire("eval_step:after", batch=data, split=self.split, **result)


def _in_dataset_order(numbered: list[tuple[int, Any]]) -> list[Any]:
    """All processes' entries, so that even the rounding is the same on any number of them."""
    everyone = [entry for entries in gather(numbered) for entry in entries]
    return [value for _, value in sorted(everyone, key=lambda entry: entry[0])]


def _names_outputs(predict_fn: Callable[..., Any]) -> bool:
    """Whether it takes `outputs=None`, and so can do without a forward pass of its own."""
    if isinstance(predict_fn, partial) and isinstance(predict_fn.func, Injected):
        predict_fn = predict_fn.func.function  # As Recipe has wrapped it.
    parameter = parameters(predict_fn)[0].get("outputs")
    return parameter is not None and parameter.default is None
