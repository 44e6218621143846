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
    """The item-weighted means of the loss and the monitors, the same on all processes.

    `compute_metrics(means, outputs)` adds figures; `outputs` are those of `predict_fn`, if there is
    one. A `predict_fn` that takes `outputs=None` gets what the loss has returned for the same batch
    beside its scalars, and can spare itself the forward pass.

    An "eval:after" hook can add more to its `metrics`. The loss may be left out here. The model,
    with its modes, weights and buffers, and the generators are left as they were.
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
        with _undoing_later(plain, afterwards):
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
        return Sweep(plain, accelerator, predict_fn=predict_fn).run(loader)[1]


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
