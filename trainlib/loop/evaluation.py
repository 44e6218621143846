"""Validation and prediction: every sample once, on any number of processes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from typing import Any, TypeVar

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
from trainlib.loop.joint_loss import JointLoss, count_samples, join_features
from trainlib.loop.losses import as_dict, split_result, split_scalars
from trainlib.loop.meters import Means, as_metrics, snapshot_scalars, to_floats
from trainlib.loop.model_state import ModelState
from trainlib.loop.outputs import Columns, gather_parts, join, per_sample
from trainlib.loop.predictions import Predictions
from trainlib.loop.streamed_metrics import count_metric_updates, run_compute_metrics
from trainlib.seeding import keeping_generators

T = TypeVar("T")
Score = tuple[dict[str, Any], float]  # A micro-batch's scalars, and the items they are means over.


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
        compute_metrics: `compute_metrics(means, outputs)` returns further metrics by name.
        hooks: The hooks of the eval events. An "eval:after" hook can add to its `metrics`.
        max_batches: Stop after this many global batches.

    Returns:
        The means of the loss and the other scalars over all items, and the further metrics. All
        processes get the same.
    """
    hooks = hooks or Hooks()
    plain = unwrap(model)
    loss_module = unwrap(model, keep_loss=True)  # Through DDP, uneven shards would hang.
    loss_fn = bind(compute_loss, plain) if compute_loss else loss_module
    joint = compute_loss or getattr(loss_module, "joint", None)
    unbound_loss = compute_loss or getattr(loss_module, "unbound_loss", None)
    hooks.shared.update(model=plain, accelerator=accelerator)
    loop = _EvalLoop(
        plain,
        accelerator,
        loss_fn=loss_fn,
        joint=joint if isinstance(joint, JointLoss) else None,
        count_items=count_items,
        predict_fn=predict_fn if compute_metrics else None,
        hooks=hooks,
        split=getattr(loader, "name", None),
    )
    with _taking_snapshot(accelerator.device, plain, unbound_loss, predict_fn) as snapshot:
        hooks.fire("eval:before", split=loop.split)
        # Weights that a hook has swapped in are for another hook to swap out.
        swapped = snapshot.changed_tensors() if hooks.has("eval:before") else ()
        hooks.fire("eval:ready")
        updates_before = count_metric_updates() if compute_metrics else {}
        metrics, outputs = loop.run(loader, max_batches)
        # The last hooks may read what the passes have left, and what they change themselves stays.
        undo = snapshot.plan_undo(keep=swapped)
        snapshot.watches.close()
        if compute_metrics:
            metrics |= run_compute_metrics(
                lambda: as_metrics(compute_metrics(dict(metrics), outputs), "compute_metrics"),
                updates_before,
            )
        if hooks.has("eval:after"):
            hooks.fire("eval:after", metrics=metrics, split=loop.split)
            metrics = gather(as_metrics(metrics, "An eval:after hook"))[0]  # Process 0's.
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
    with _taking_snapshot(accelerator.device, plain, predict_fn) as snapshot:
        _, outputs = _EvalLoop(plain, accelerator, predict_fn=predict_fn).run(loader)
        snapshot.restore()
    return outputs


@contextmanager
def _taking_snapshot(
    device: torch.device, model: nn.Module, *functions: object
) -> Iterator[ModelState]:
    """Yield a snapshot of the model, and restore it if the block raises or the run is stopped.

    The global random generators are restored in any case.
    """
    with keeping_generators(device), ModelState(model, *functions) as snapshot:
        try:
            yield snapshot
        except BaseException as error:
            snapshot.restore()
            if "does not require grad" not in str(error):
                raise
            raise UserError(
                "Validation and prediction run without gradients, and this pass needs them. Put "
                "its computation inside `with torch.enable_grad():`."
            ) from error


@dataclass(slots=True)
class _Pass:
    """One micro-batch, as the loss has seen it."""

    micro: MicroBatch
    data: Any  # On the device.
    items: float  # What its means are over.


@dataclass
class _EvalLoop:
    """One pass over a split without gradients, which computes the loss, predictions, or both."""

    model: nn.Module
    accelerator: Accelerator
    loss_fn: Callable[[Any], Any] | None = None
    joint: JointLoss | None = None  # If the loss is a joint one, this is used and not `loss_fn`.
    count_items: Callable[[Any], Any] | None = None
    predict_fn: Callable[..., Any] | None = None
    hooks: Hooks = field(default_factory=Hooks)
    split: str | None = None

    def __post_init__(self) -> None:
        self._scores: list[tuple[int, Score]] = []  # Each with the number of its micro-batch.
        self._predictions = Predictions()
        self._device = self.accelerator.device
        # Accelerate's takes as long as a small layer, even in fp32, where it does nothing.
        self._autocast = self.accelerator.autocast if self.accelerator.native_amp else nullcontext
        self._reuses_outputs = self.predict_fn is not None and _takes_outputs(self.predict_fn)

    @torch.no_grad()
    def run(
        self, loader: Iterable[Any], max_batches: int | None = None
    ) -> tuple[dict[str, float], Columns]:
        """Return the means of the loss and the monitors, and the predictions, of all processes."""
        broadcast_buffers(self.model)
        batches = global_batches(loader, self.accelerator, purpose="eval")
        with eval_mode(self.model):
            for batch in islice(batches, max_batches):
                self._run_batch(batch)
                self.hooks.fire("eval:between_batches")

        to_floats([scalars for _, (scalars, _) in self._scores])
        scores = _gather_in_order(self._scores)
        if self.loss_fn and max_batches is None and not any(items for _, items in scores):
            raise UserError("There is nothing to evaluate: the split has no samples or no items.")
        means = Means()
        for scalars, items in scores:
            means.add(scalars, items)

        parts = _gather_in_order(self._predictions.read())
        if any(part.keys() != parts[0].keys() for part in parts):
            raise UserError("predict must return the same names for every batch.")
        return means.read(), join(parts)

    def _run_batch(self, batch: GlobalBatch) -> None:
        """Score and predict this process's micro-batches of one global batch.

        Fillers run too, since the model may need all processes. Their results are discarded.
        """
        device = self._device
        joint_passes: list[tuple[_Pass, Columns]] = []  # Each with its features.
        for micro in self._micro_batches_to_run(batch):
            data = micro.data_on(device)
            predict_fn = self.predict_fn
            if self.loss_fn is not None:
                batch.reseed("forward", device, micro)
                current = self._start_pass(micro, data)
                if self.joint is None:
                    with self._autocast():
                        result = self.loss_fn(current.data)
                    loss, monitors, outputs = _split_eval_result(result)
                    if predict_fn and self._reuses_outputs:  # A copy, as hooks may change them.
                        predict_fn = partial(predict_fn, outputs=copy_nest(outputs))
                    self._finish_pass(current, loss, monitors, outputs)
                else:
                    compute_features = bind(self.joint.features_of, self.model)
                    with self._autocast():
                        features = compute_features(current.data, micro.samples)
                    if micro.samples:
                        joint_passes.append((current, features))
            if predict_fn is not None:
                batch.reseed("predict", device, micro)
                with self._autocast():
                    predicted = bind(predict_fn, self.model)(data)
                if micro.samples:
                    self._predictions.add(micro.number, predicted, micro.samples)
        if self.joint is not None:
            self._score_jointly(self.joint, batch, joint_passes)

    def _micro_batches_to_run(self, batch: GlobalBatch) -> list[MicroBatch]:
        """Return none if the collate function left no sample, unless FSDP needs this process."""
        first = batch.micro_batches[0]
        if first.dropped and not first.samples and not is_sharded(self.model):
            return []
        return batch.micro_batches

    def _start_pass(self, micro: MicroBatch, data: Any) -> _Pass:
        """Count a micro-batch's items, and show its data to the hooks before the loss gets it."""
        items = micro.count(self.count_items) if self.count_items else micro.samples
        if self.predict_fn:  # The loss may change its batch, and `predict_fn` needs the original.
            data = copy_nest(data)
        self.hooks.fire("eval_step:before", batch=data, split=self.split)
        return _Pass(micro, data, items)

    def _finish_pass(
        self, current: _Pass, loss: Tensor | None, monitors: dict[str, Any], outputs: Columns
    ) -> None:
        """Record a micro-batch's scalars, and show its results to the hooks. A filler has none."""
        if not current.micro.samples:
            return
        scalars = monitors if loss is None else {"loss": loss.detach(), **monitors}
        self._scores.append((current.micro.number, (snapshot_scalars(scalars), current.items)))
        self.hooks.fire(
            "eval_step:after",
            batch=current.data,
            split=self.split,
            loss=loss,
            monitors=monitors,
            outputs=outputs,
        )

    def _score_jointly(
        self, joint: JointLoss, batch: GlobalBatch, passes: list[tuple[_Pass, Columns]]
    ) -> None:
        """Compute the joint loss from all processes' features, and finish this one's passes."""
        device = self._device
        parts = gather_parts({each.micro.number: features for each, features in passes}, device)
        if not parts:
            return
        all_features = join_features(parts)
        batch.reseed("joint", device)
        with self._autocast():
            result = bind(joint.loss, self.model)(dict(all_features))
        loss, monitors, outputs = _split_eval_result(result)

        rows: dict[int, slice] = {}  # Where each micro-batch's samples are in the joined columns.
        samples = 0
        for number, part in parts.items():
            rows[number] = slice(samples, samples + count_samples(part))
            samples = rows[number].stop
        columns = per_sample(all_features | outputs, samples)
        for each, _ in passes:  # The hooks get each sample's outputs once.
            own = {name: column[rows[each.micro.number]] for name, column in columns.items()}
            self._finish_pass(each, loss, monitors, own)


def _split_eval_result(result: Any) -> tuple[Tensor | None, dict[str, Any], dict[Any, Any]]:
    """Split a result as `split_result` does, but allow it to have no loss.

    In eval mode, a detector returns only what it has found.
    """
    if isinstance(result, Tensor):  # The usual case, before the slower checks.
        return result.mean() if result.ndim else result, {}, {}
    if isinstance(result, list | tuple):
        return None, {}, {"output": result}
    values = {} if result is None else as_dict(result, "loss")
    if values.get("loss") is not None:
        return split_result(values)
    values.pop("loss", None)
    return None, *split_scalars(values)


def _gather_in_order(numbered: list[tuple[int, T]]) -> list[T]:
    """Return all processes' values, sorted by the numbers of their micro-batches.

    In that order, even the rounding of a mean is the same on any number of processes.
    """
    entries = chain.from_iterable(gather(numbered))
    return [value for _, value in sorted(entries, key=itemgetter(0))]


def _takes_outputs(predict_fn: Callable[..., Any]) -> bool:
    """Return whether `predict_fn` takes `outputs=None`, and so needs no forward pass of its own."""
    if isinstance(predict_fn, partial) and isinstance(predict_fn.func, Injected):
        predict_fn = predict_fn.func.function  # As Recipe has wrapped it.
    parameter = parameters(predict_fn)[0].get("outputs")
    return parameter is not None and parameter.default is None
