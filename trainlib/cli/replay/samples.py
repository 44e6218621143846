"""Run the samples of a step one by one, to give each its own loss and to find those at fault."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.cli.replay.batches import (
    copy_batch,
    flatten_batch,
    is_finite,
    one_sample,
    sample_names,
)
from trainlib.cli.replay.layers import Nonfinite, NonfiniteTracer
from trainlib.data.nested import to_device
from trainlib.internals.layers import BatchNorm
from trainlib.loop.buffers import remember_buffers
from trainlib.loop.joint_loss import JointLoss
from trainlib.loop.losses import split_result
from trainlib.loop.outputs import per_sample
from trainlib.seeding import set_generators

# Where a sample can be at fault, from the surest sign that it is the cause to the least sure.
CAUSES = ("input", "exception", "loss", "statistics", "gradient")
_DROPOUTS = ("Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "DropPath", "StochasticDepth")


@dataclass
class ForwardPass:
    """A micro-batch of the step, and the generators, as they reached the loss."""

    number: int
    samples: int
    indices: list[int] | None
    data: Any
    generators: dict[str, Any]
    has_run: bool = False


class SampleLosses:
    """Runs each sample of a step alone.

    `with_gradients` is for a step that was not finite: a sample's gradient may be at fault there,
    though its loss is finite.
    """

    def __init__(
        self, model: nn.Module, recipe: Any, accelerator: Any, *, with_gradients: bool
    ) -> None:
        self._model = model
        self._recipe = recipe
        self._accelerator = accelerator
        self._with_gradients = with_gradients
        self._restore_buffers = remember_buffers(model)

    def describe(self, micro: ForwardPass) -> dict[str, Any]:
        """Return the micro-batch's contents and samples, and perhaps a "note" on their losses."""
        contents = flatten_batch(micro.data, micro.samples)
        columns = per_sample(contents, micro.samples)
        indices: list[Any] = micro.indices or [None] * micro.samples
        samples = [{"index": index, "loss": None} for index in indices]
        for title, names in sample_names(columns).items():
            for sample, name in zip(samples, names, strict=True):
                sample[title] = name
        note: str | None
        if isinstance(self._recipe.compute_loss, JointLoss):
            note = "The recipe has a joint loss, so a sample has no loss of its own."
        elif not columns:
            note = "No part of the batch has a row for each sample, so none has a loss of its own."
        else:
            note = self._add_losses(micro, samples)
        masked = self._blame_inputs(samples, columns)
        return {
            "number": micro.number,
            "samples": samples,
            "columns": columns,
            "contents": contents,
            "nonfinite_parts": [name for name in _nonfinite(micro.data) if name not in masked],
            "note": note,
        }

    def trace_nonfinite(self, passes: list[ForwardPass]) -> dict[str, Nonfinite]:
        """Run the micro-batches forward and backward, and return the tracer's `faults`."""
        tracer = NonfiniteTracer(self._model)
        with tracer.attached(), suppress(Exception):  # The step itself has shown any error.
            for micro in passes:
                loss = self._loss(micro, copy_batch(micro.data))
                tracer.hook_graph([loss], None)
                loss.backward()
        return tracer.faults

    def _loss(self, micro: ForwardPass, data: Any) -> Tensor:
        self._restore_buffers()
        set_generators(micro.generators, self._accelerator.device)
        with self._accelerator.autocast():
            data = to_device(data, self._accelerator.device)
            return split_result(self._recipe.compute_loss(self._model, data))[0]

    def _add_losses(self, micro: ForwardPass, samples: list[dict[str, Any]]) -> str | None:
        """Give each sample its loss. Return a note, unless they average to the micro-batch's."""
        context = _BatchContext(self._model, micro.samples)
        whole = math.nan
        with context.running(None), suppress(Exception):  # The sample that raises is found below.
            whole = self._loss(micro, copy_batch(micro.data)).item()
        errors = {}
        for row, sample in enumerate(samples):
            try:
                with context.running(row):
                    sample |= self._run_sample(micro, one_sample(micro.data, micro.samples, row))
            except Exception as error:
                errors[row] = f"{type(error).__name__}: {error}".splitlines()[0]
            if row in context.overflowing and "fault" not in sample:
                sample.update(cause="statistics", fault="it overflows BatchNorm's statistics")
        if len(errors) == len(samples) > 1:
            return f"compute_loss cannot take one sample alone ({errors[0]}), so none has a loss."
        for row, text in errors.items():
            samples[row].update(cause="exception", fault=f"it raises {text}")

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

    def _run_sample(self, micro: ForwardPass, data: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if self._recipe.count_items is not None:
            found["items"] = float(self._recipe.count_items(data))
            if not found["items"]:
                return found
        loss = self._loss(micro, data)
        found["loss"] = loss.item()
        if not math.isfinite(found["loss"]):
            found.update(cause="loss", fault=f"its loss is {found['loss']}")
        elif self._with_gradients and loss.requires_grad:
            self._model.zero_grad()
            loss.backward()
            gradients = [each.grad for each in self._model.parameters() if each.grad is not None]
            # A run also stops at finite gradients whose norm is not.
            if not all(is_finite(each.abs().square().sum()) for each in gradients):
                found.update(cause="gradient", fault="its gradient is not finite")
        return found

    def _blame_inputs(self, samples: list[dict[str, Any]], columns: dict[str, Any]) -> set[str]:
        """Mark the faulty samples whose input is not finite.

        Returns the parts in which NaN only marks what is missing, since valid samples have it too.
        """
        suspects = []
        masked = set()
        for row, sample in enumerate(samples):
            parts = _nonfinite(one_sample(columns, len(samples), row))
            if "fault" in sample or (self._with_gradients and sample["loss"] is None):
                suspects.append((sample, parts))
            elif sample["loss"] is not None:
                masked.update(parts)
        for sample, parts in suspects:
            if names := ", ".join(name for name in parts if name not in masked):
                sample.update(cause="input", fault=f"its input is not finite ({names})")
        return masked


def _nonfinite(batch: Any) -> list[str]:
    return [name for name, value in flatten_batch(batch).items() if not is_finite(value)]


class _BatchContext:
    """Gives a single sample the BatchNorm statistics and dropout masks that it had in its batch.

    A pass over the whole batch records them. The statistics leave out the samples that are not
    finite, so that such a sample does not corrupt its neighbours.
    """

    def __init__(self, model: nn.Module, samples: int) -> None:
        self._model = model
        self._samples = samples
        self._recorded: defaultdict[nn.Module, list[Tensor]] = defaultdict(list)  # For each call.
        self.overflowing: set[int] = set()  # The rows that would have corrupted the statistics.

    @contextmanager
    def running(self, row: int | None) -> Iterator[None]:
        """Put it around the pass of the sample in that row, or with None, of the whole batch."""
        self._row = row
        self._calls = Counter[nn.Module]()
        with ExitStack() as stack:
            for module in self._model.modules():
                if module.training and isinstance(module, BatchNorm):
                    for name in ("training", "running_mean", "running_var"):
                        stack.callback(setattr, module, name, getattr(module, name))
                    module.training = False
                    stack.enter_context(module.register_forward_pre_hook(self._set_statistics))
                elif module.training and type(module).__name__ in _DROPOUTS:
                    stack.enter_context(module.register_forward_pre_hook(self._ask_for_mask))
                    stack.enter_context(module.register_forward_hook(self._apply_mask))
            yield

    def _recall(self, module: nn.Module, make: Callable[[], Tensor]) -> Tensor:
        recorded, call = self._recorded[module], self._calls[module]
        self._calls[module] += 1
        if self._row is None:
            recorded.append(make())
        return recorded[call] if call < len(recorded) else make()

    def _set_statistics(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        def measure() -> Tensor:
            values = inputs[0].detach().to(torch.promote_types(inputs[0].dtype, torch.float32))
            is_valid = values.square().flatten(1).sum(1).isfinite()
            if is_valid.any():
                if self._row is None and len(values) == self._samples:
                    self.overflowing.update((~is_valid).nonzero().flatten().tolist())
                values = values[is_valid]
            channels = values.transpose(0, 1).flatten(1)  # (B, C, ...) -> (C, all the rest)
            return torch.stack([channels.mean(1), channels.var(1, correction=0)])

        module.running_mean, module.running_var = self._recall(module, measure)

    def _ask_for_mask(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        """Dropout turns an input of ones into its mask."""
        self._input = inputs[0]
        return torch.ones_like(self._input)

    def _apply_mask(self, module: nn.Module, _: Any, drawn: Tensor) -> Tensor:
        mask = self._recall(module, lambda: drawn)
        if self._row is not None and mask.ndim and not len(mask) % self._samples:
            mask = mask.chunk(self._samples)[self._row]
        return self._input * mask if mask.shape == self._input.shape else self._input
