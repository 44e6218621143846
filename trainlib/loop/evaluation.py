"""Validation and prediction: every sample once, on any number of processes."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainlib.data.dataloader import global_batches
from trainlib.data.nests import is_column, map_nest
from trainlib.distributed.collectives import broadcast_buffers, gather, on_main
from trainlib.distributed.fsdp import bind
from trainlib.distributed.unwrapping import eval_mode, unwrap
from trainlib.errors import UserError
from trainlib.loop.hooks import Hooks
from trainlib.loop.looking import ModelState
from trainlib.loop.losses import as_dict, split_result, split_scalars
from trainlib.loop.meters import Means, hold, to_floats
from trainlib.seeding import keeping_generators

Outputs = dict[Any, Any]  # For each name, a tensor or a list with one entry for each sample.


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
    """The item-weighted means of the loss and the monitors, the same on all processes.

    `compute_metrics(means, outputs)` adds figures; `outputs` are those of `predict_fn`, if there is
    one. The model, with its modes, weights and buffers, and the generators are left as they were.
    """
    hooks, plain = hooks or Hooks(), unwrap(model)
    inner = unwrap(model, keep_loss=True)  # Through DDP, uneven shards would hang.
    loss_fn = bind(compute_loss, plain) if compute_loss else inner
    hooks.shared.update(model=plain, accelerator=accelerator)
    predict_fn = predict_fn if compute_metrics else None
    with keeping_generators(accelerator.device), ExitStack() as afterwards:
        hooks.fire("eval:before")
        # The last hooks may read what the passes have left, and what they change themselves stays.
        with _undoing_later(plain, afterwards):
            metrics, outputs = _sweep(
                plain, loader, accelerator, loss_fn, count_items, predict_fn, hooks, max_batches
            )
        if compute_metrics is not None:
            metrics |= on_main(lambda: _figures(compute_metrics(dict(metrics), outputs)))
        hooks.fire("eval:after", metrics=metrics)
    return metrics


def predict(
    model: nn.Module,
    loader: Iterable[Any],
    accelerator: Accelerator,
    *,
    predict_fn: Callable[..., Any] | None = None,
) -> Outputs:
    """The outputs of `predict_fn(model, batch)`, or of `model(batch)`, in dataset order.

    Tensors are joined on the CPU, or listed by sample if their shapes differ between batches.
    Anything but a mapping or a dataclass is named "output". All processes get all of it.
    """
    predict_fn = predict_fn or (lambda model, batch: model(batch))
    plain = unwrap(model)
    with (
        keeping_generators(accelerator.device),
        ExitStack() as afterwards,
        _undoing_later(plain, afterwards),
    ):
        return _sweep(plain, loader, accelerator, None, None, predict_fn, Hooks(), None)[1]


@contextmanager
def _undoing_later(model: nn.Module, afterwards: ExitStack) -> Iterator[None]:
    """What the passes inside write to the model is undone when `afterwards` closes."""
    found = ModelState(model)
    try:
        yield
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
        raise UserError(
            "Validation and prediction run without gradients, and this pass needs them. Put its "
            "computation inside `with torch.enable_grad():`."
        ) from error
    finally:
        afterwards.callback(found.plan_undo())


@torch.no_grad()
def _sweep(
    model: nn.Module,
    loader: Iterable[Any],
    accelerator: Accelerator,
    loss_fn: Callable[[Any], Any] | None,
    count_items: Callable[[Any], Any] | None,
    predict_fn: Callable[..., Any] | None,
    hooks: Hooks,
    max_batches: int | None,
) -> tuple[dict[str, float], Outputs]:
    reports: list[dict[str, Any]] = []
    weights: list[tuple[int, float]] = []
    predicted: list[tuple[int, Outputs]] = []
    device = accelerator.device
    broadcast_buffers(model)
    with eval_mode(model):
        for batch in islice(global_batches(loader, accelerator, purpose="eval"), max_batches):
            for micro in batch.micro_batches:  # Fillers run too, but count for nothing.
                batch.reseed("forward", device, micro)
                data = micro.data_on(device)
                if loss_fn is not None:
                    weights.append((micro.number, micro.count(count_items)))
                    own = map_nest(_copy, data) if predict_fn else data  # The loss may change it.
                    hooks.fire("eval_step:before", batch=own)
                    with accelerator.autocast():
                        loss, monitors, outputs = split_result(loss_fn(own))
                    reports.append(hold({"loss": loss.detach(), **monitors}))
                    hooks.fire(
                        "eval_step:after", batch=own, loss=loss, monitors=monitors, outputs=outputs
                    )
                if predict_fn is not None:
                    batch.reseed("predict", device, micro)
                    with accelerator.autocast():
                        returned = bind(predict_fn, model)(data)
                    if micro.samples:
                        predicted.append((micro.number, _by_sample(returned, micro.samples)))

    scored = [
        (number, (figures, items))
        for (number, items), figures in zip(weights, to_floats(reports), strict=True)
    ]
    means = Means()
    for figures, items in _in_dataset_order(scored):
        means.add(figures, items)
    if loss_fn is not None and not means.sums and max_batches is None:
        raise UserError("There is nothing to evaluate: the split has no samples or no items.")
    return means.read(), _join(_in_dataset_order(predicted))


def _in_dataset_order(numbered: list[tuple[int, Any]]) -> list[Any]:
    """All processes' entries, so that even the rounding is the same on any number of them."""
    everyone = [entry for entries in gather(numbered) for entry in entries]
    return [value for _, value in sorted(everyone, key=lambda entry: entry[0])]


def _copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else copy.copy(leaf)


def _by_sample(returned: Any, samples: int) -> Outputs:
    outputs = as_dict(returned, "output")
    for name, value in outputs.items():
        if isinstance(value, np.ndarray):
            is_numeric = value.dtype.kind in "biufc"
            value = torch.from_numpy(value.copy()) if is_numeric else value.tolist()
        if not is_column(value) or len(value) != samples:
            raise UserError(f"predict's '{name}' must have an entry for each of {samples} samples.")
        outputs[name] = map_nest(_to_host, value if isinstance(value, Tensor) else list(value))
    return outputs


def _to_host(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value.to("cpu") if hasattr(value, "to") else value
    dtype = torch.float32 if value.dtype == torch.bfloat16 else None  # NumPy has no bfloat16.
    return value.detach().to("cpu", dtype, copy=True)


def _join(parts: list[Outputs]) -> Outputs:
    if not parts:
        return {}
    if any(part.keys() != parts[0].keys() for part in parts):
        raise UserError("predict must return the same names for every batch.")
    joined: Outputs = {}
    for name in parts[0]:
        columns = [part[name] for part in parts]
        alike = all(isinstance(c, Tensor) and c.shape[1:] == columns[0].shape[1:] for c in columns)
        joined[name] = torch.cat(columns) if alike else [entry for c in columns for entry in c]
    return joined


def _figures(returned: Any) -> dict[str, float]:
    if not isinstance(returned, Mapping):
        raise UserError(f"compute_metrics must return a mapping, not {type(returned).__name__}.")
    scalars, rest = split_scalars(returned)
    for name, value in rest.items():
        if not hasattr(value, "reshape") or len(value.reshape(-1)) != 1:
            raise UserError(f"compute_metrics must return single numbers, and '{name}' is not one.")
        scalars[str(name)] = value.item()
    return to_floats([hold(scalars)])[0]
