"""Each sample's own loss."""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.cli.replay.alone import BatchContext
from trainlib.cli.replay.batches import (
    Seen,
    contents,
    copy_batch,
    is_finite,
    nonfinite_parts,
    one_sample,
    sample_names,
)
from trainlib.cli.replay.nonfinite import NonfiniteWatch
from trainlib.data.batches import MicroBatch
from trainlib.data.nested import to_device
from trainlib.loop.joint_loss import JointLoss
from trainlib.loop.losses import split_result
from trainlib.loop.model_state import remember_buffers
from trainlib.loop.outputs import per_sample
from trainlib.seeding import set_generators

# From the surest sign that a sample is the cause to the least sure.
FAULTS = ("its input", "it raises", "its loss", "it overflows", "its gradient")


class Samples:
    """`with_gradients` is for a step that was not finite: a sample's loss may be, all the same."""

    def __init__(
        self, model: nn.Module, recipe: Any, accelerator: Any, *, with_gradients: bool
    ) -> None:
        self._model, self._recipe, self._accelerator = model, recipe, accelerator
        self._with_gradients = with_gradients
        self._restore_buffers = remember_buffers(model)

    def _loss(self, seen: Seen, data: Any) -> Tensor:
        self._restore_buffers()
        set_generators(seen.generators, self._accelerator.device)
        with self._accelerator.autocast():
            data = to_device(data, self._accelerator.device)
            return split_result(self._recipe.compute_loss(self._model, data))[0]

    def run_again(self, micro_batches: list[Seen], watch: NonfiniteWatch) -> None:
        """Forward and backward without compiling, so that each module can be watched."""
        with watch.attached(), suppress(Exception):  # The step itself has shown any error.
            for seen in micro_batches:
                watch.note_loss(loss := self._loss(seen, copy_batch(seen.data)))
                loss.backward()

    def look_at(self, seen: Seen) -> dict[str, Any]:
        """The micro-batch's contents and samples, and perhaps a "note" on their losses."""
        everything = contents(seen.data, seen.samples)
        columns = per_sample(everything, seen.samples)
        names = sample_names(columns)
        samples: list[dict[str, Any]] = [
            {"index": None if seen.indices is None else seen.indices[row], "loss": None}
            | {title: column[row] for title, column in names.items()}
            for row in range(seen.samples)
        ]
        note: str | None
        if isinstance(self._recipe.compute_loss, JointLoss):
            note = "The recipe has a joint loss, so a sample has no loss of its own."
        elif not columns:
            note = "No part of the batch has a row for each sample, so none has a loss of its own."
        else:
            note = self._add_losses(seen, samples)
        masked = self._blame_inputs(samples, columns) if columns else set()
        return {
            "number": seen.number,
            "samples": samples,
            "columns": columns,
            "rest": {name: value for name, value in everything.items() if name not in columns},
            "nonfinite_parts": [name for name in nonfinite_parts(seen.data) if name not in masked],
            "note": note,
        }

    def _blame_inputs(self, samples: list[dict[str, Any]], columns: dict[str, Any]) -> set[str]:
        """Returns the parts in which NaN only marks what is missing: sound samples have it too."""
        suspects, masked = [], set()
        for row, sample in enumerate(samples):
            parts = nonfinite_parts(one_sample(columns, len(samples), row))
            if "fault" in sample or (self._with_gradients and sample["loss"] is None):
                suspects.append((sample, parts))
            elif sample["loss"] is not None:
                masked.update(parts)
        for sample, parts in suspects:
            if spoilt := [name for name in parts if name not in masked]:
                sample["fault"] = f"its input is not finite ({', '.join(spoilt)})"
        return masked

    def _add_losses(self, seen: Seen, samples: list[dict[str, Any]]) -> str | None:
        context, whole = BatchContext(self._model, seen.samples), math.nan
        with context.running(None), suppress(Exception):  # The sample that raises is found below.
            whole = float(self._loss(seen, copy_batch(seen.data)).detach())
        errors = {}
        for row, sample in enumerate(samples):
            try:
                with context.running(row):
                    sample |= self._own_loss(seen, one_sample(seen.data, seen.samples, row))
            except Exception as error:
                errors[row] = f"{type(error).__name__}: {error}".splitlines()[0]
            if row in context.overflowing:
                sample.setdefault("fault", "it overflows BatchNorm's statistics")
        if len(errors) == len(samples) > 1:
            return f"compute_loss cannot take one sample alone ({errors[0]}), so none has a loss."
        for row, text in errors.items():
            samples[row]["fault"] = f"it raises {text}"
        return self._compare_with(whole, samples)

    def _own_loss(self, seen: Seen, data: Any) -> dict[str, Any]:
        own: dict[str, Any] = {}
        if self._recipe.count_items is not None:
            own["items"] = MicroBatch(data, 1, seen.number).count(self._recipe.count_items)
            if not own["items"]:
                return own
        loss = self._loss(seen, data)
        own["loss"] = float(loss.detach())
        if not math.isfinite(own["loss"]):
            own["fault"] = f"its loss is {own['loss']}"
        elif self._with_gradients and loss.requires_grad:
            self._model.zero_grad()
            loss.backward()
            gradients = [parameter.grad for parameter in self._model.parameters()]
            # A run also stops at finite gradients whose norm is not.
            squares = (torch.square(each.abs()).sum() for each in gradients if each is not None)
            if not all(map(is_finite, squares)):
                own["fault"] = "its gradient is not finite"
        return own

    def _compare_with(self, whole: float, samples: list[dict[str, Any]]) -> str | None:
        """A note, unless the samples' losses add up to that of their micro-batch."""
        counted = [(s["loss"], s.get("items", 1)) for s in samples if s["loss"] is not None]
        if not counted or not math.isfinite(whole) or any("fault" in each for each in samples):
            return None
        mean = sum(loss * items for loss, items in counted) / sum(items for _, items in counted)
        tolerance = 0.03 if self._accelerator.native_amp else 0.002
        if math.isclose(mean, whole, rel_tol=tolerance, abs_tol=1e-6):
            return None
        return (
            f"The samples' own losses average {mean:.4g} where their micro-batch has {whole:.4g}, "
            "so take them as a guide. The loss couples its samples, weights them, or draws random "
            "numbers outside dropout modules."
        )


def worst_first(sample: dict[str, Any]) -> tuple[int, float]:
    """A key to sort by."""
    if "fault" in sample:
        return [sample["fault"].startswith(each) for each in FAULTS].index(True), 0
    return len(FAULTS), math.inf if sample["loss"] is None else -sample["loss"]
