"""Let `compute_metrics` use torchmetrics on several processes.

A torchmetrics `Metric` sums its state over all processes in `compute`. That is right for a streamed
metric, which each process has updated with its own batches. It is wrong for one that
`compute_metrics` updates, since that function has all samples: on process 0 alone it would hang,
and on all processes it would count each sample several times.

Why this patches and scans: the user creates the metrics and keeps them anywhere, so we cannot pass
them an option. To hide `torch.distributed` is the only way to keep those that `compute_metrics`
creates, and other libraries, from waiting for the other processes. A streamed metric would then
silently give process 0's part alone, so each must be found and exempted. torchmetrics keeps no
list of them, and only the garbage collector's list is sure to be complete. With one process, none
of this happens.
"""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, Protocol, TypeVar
from unittest.mock import patch

from trainlib.distributed.collectives import gather, on_each, on_main
from trainlib.distributed.processes import world_size

T = TypeVar("T")


class Metric(Protocol):
    """What is used here of a `torchmetrics.Metric`."""

    update_count: int
    distributed_available_fn: Callable[[], bool]


def count_metric_updates() -> dict[int, int]:
    """Return how often each torchmetrics object has been updated, by its id."""
    return {id(metric): metric.update_count for metric in _all_metrics()}


def run_compute_metrics(compute: Callable[[], T], updates_before: dict[int, int]) -> T:
    """Call `compute` on process 0, and return its result on all processes.

    If the validation has updated a metric, all processes call it, so that they can sum that metric.
    `updates_before` is what `count_metric_updates` returned before the validation.
    """
    if world_size() == 1:
        return compute()
    metrics = _all_metrics()
    has_streamed = any(each.update_count > updates_before.get(id(each), 0) for each in metrics)
    if any(gather(has_streamed)):
        return on_each(_hiding_other_processes(metrics)(compute))[0]
    return on_main(_hiding_other_processes()(compute))


def _all_metrics() -> list[Metric]:
    """Return every torchmetrics object that exists, if there are several processes."""
    if world_size() == 1 or "torchmetrics" not in sys.modules:
        return []
    metric_class = sys.modules["torchmetrics"].Metric
    # `isinstance` would read each object's `__class__`, which runs code in proxies.
    return [each for each in gc.get_objects() if metric_class in type(each).__mro__]


@contextmanager
def _hiding_other_processes(exempt: Iterable[Metric] = ()) -> Iterator[None]:
    """Make libraries believe that this process is alone.

    Each of the `exempt` metrics still sums over the processes, until it is updated or reset.
    """
    with ExitStack() as patches:
        patches.enter_context(patch("torch.distributed.is_initialized", lambda: False))
        for metric in exempt:
            patches.enter_context(patch.object(metric, "distributed_available_fn", lambda: True))
            for name in ("update", "reset"):
                method = _ending_exemption(metric, getattr(metric, name))
                patches.enter_context(patch.object(metric, name, method))
        yield


def _ending_exemption(metric: Metric, method: Callable[..., T]) -> Callable[..., T]:
    """Wrap a metric's method, so that a call stops the metric from summing over the processes."""

    @wraps(method)  # A MetricCollection reads the signature of `update`.
    def wrapped(*args: Any, **kwargs: Any) -> T:
        metric.distributed_available_fn = lambda: False
        return method(*args, **kwargs)

    return wrapped
