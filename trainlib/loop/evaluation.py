"""Validation and prediction: every sample once, on any number of processes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from accelerate import Accelerator
from torch import nn

from trainlib.distributed.collectives import gather
from trainlib.distributed.fsdp import bind
from trainlib.distributed.unwrapping import unwrap
from trainlib.errors import UserError
from trainlib.loop.hooks import Hooks
from trainlib.loop.joint import JointLoss
from trainlib.loop.looking import ModelState
from trainlib.loop.meters import as_figures
from trainlib.loop.samples import Columns
from trainlib.loop.streamed_metrics import StreamedMetrics
from trainlib.loop.sweep import Sweep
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
    sweep = Sweep(
        plain,
        accelerator,
        loss_fn,
        joint if isinstance(joint, JointLoss) else None,
        count_items,
        predict_fn if compute_metrics else None,
        hooks,
        split=getattr(loader, "name", None),
    )
    with keeping_generators(accelerator.device), ExitStack() as afterwards:
        hooks.fire("eval:before", split=sweep.split)
        streamed = StreamedMetrics() if compute_metrics else None
        # The last hooks may read what the passes have left, and what they change themselves stays.
        with _undoing_later(ModelState(plain, loss_fn, predict_fn), afterwards):
            metrics, outputs = sweep.run(loader, max_batches)
        if compute_metrics and streamed:
            metrics |= streamed.run(
                lambda: as_figures(compute_metrics(dict(metrics), outputs), "compute_metrics")
            )
        if hooks.has("eval:after"):
            hooks.fire("eval:after", metrics=metrics, split=sweep.split)
            metrics = gather(as_figures(metrics, "An eval:after hook"))[0]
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
    with (
        keeping_generators(accelerator.device),
        ExitStack() as afterwards,
        _undoing_later(ModelState(plain, predict_fn), afterwards),
    ):
        return Sweep(plain, accelerator, predict_fn=predict_fn).run(loader)[1]


@contextmanager
def _undoing_later(found: ModelState, afterwards: ExitStack) -> Iterator[None]:
    """What the passes inside write to the model is undone when `afterwards` closes."""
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
