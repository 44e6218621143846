"""One pass over a split without gradients: every sample once, on any number of processes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainlib.arguments import parameters
from trainlib.data.batches import GlobalBatch, MicroBatch
from trainlib.data.dataloader import global_batches
from trainlib.data.nests import copy_nest
from trainlib.distributed.collectives import broadcast_buffers, gather
from trainlib.distributed.fsdp import bind, is_sharded
from trainlib.distributed.unwrapping import eval_mode
from trainlib.errors import UserError
from trainlib.loop.hooks import Hooks, Injected
from trainlib.loop.joint import JointLoss, join_features
from trainlib.loop.losses import split_eval_result
from trainlib.loop.meters import Means, hold, to_floats
from trainlib.loop.predictions import Predictions
from trainlib.loop.samples import Columns, gather_parts, join, per_sample


@dataclass
class Sweep:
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
                self._sweep_batch(batch)
                self.hooks.between_eval_batches()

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

    def _sweep_batch(self, batch: GlobalBatch) -> None:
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
