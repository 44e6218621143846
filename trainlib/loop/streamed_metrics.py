"""Let `compute_metrics` use torchmetrics, whose objects sum their state over all processes."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, TypeVar
from unittest.mock import patch

from trainlib.distributed.collectives import gather, on_each, on_main
from trainlib.distributed.processes import world_size

T = TypeVar("T")


class StreamedMetrics:
    """Make it before a validation's passes, to learn which metrics they feed."""

    def __init__(self) -> None:
        self._updates_before = {id(metric): metric.update_count for metric in _all_metrics()}

    def run(self, compute: Callable[[], T]) -> T:
        """It has all samples' outputs, so a metric that it feeds itself must not sum over the
        processes. One that the passes have fed must, and then all processes have to take part.
        """
        if world_size() == 1:
            return compute()
        metrics = _all_metrics()
        is_fed = any(each.update_count > self._updates_before.get(id(each), 0) for each in metrics)
        if any(gather(is_fed)):
            return on_each(_as_if_alone(metrics)(compute))[0]
        return on_main(_as_if_alone([])(compute))


def _all_metrics() -> list[Any]:
    if world_size() == 1 or "torchmetrics" not in sys.modules:
        return []
    kind = sys.modules["torchmetrics"].Metric
    return [each for each in gc.get_objects() if kind in type(each).__mro__]


@contextmanager
def _as_if_alone(shared: list[Any]) -> Iterator[None]:
    """Inside, libraries see no other process. These metrics still do, until they are fed anew."""
    with ExitStack() as patches:
        patches.enter_context(patch("torch.distributed.is_initialized", lambda: False))
        for metric in shared:
            patches.enter_context(patch.object(metric, "distributed_available_fn", lambda: True))
            for name in ("update", "reset"):
                method = _going_alone(metric, getattr(metric, name))
                patches.enter_context(patch.object(metric, name, method))
        yield


def _going_alone(metric: Any, method: Callable[..., T]) -> Callable[..., T]:
    @wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> T:
        metric.distributed_available_fn = lambda: False
        return method(*args, **kwargs)

    return wrapped
