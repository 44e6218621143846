"""Observe optimizer steps that happen outside trainlib's own loop.

A hook on the optimizer itself is used wherever the optimizer is known. `update_counts` and
`stepped_optimizers` are about optimizers that trainlib is never given, and only a global hook sees
those. Each installs its hook at its first call, and the hook then stays for the life of the
process. It only records: it never raises, and keeps no optimizer alive.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from weakref import WeakSet

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook


def call_after_each_step(optimizer: Optimizer, hook: Callable[..., None]) -> None:
    """Register a step post-hook on the optimizer, if it supports hooks.

    Some wrappers, such as many copies of Lookahead, skip `Optimizer.__init__` and so have none.
    """
    with suppress(AttributeError):
        optimizer.register_step_post_hook(hook)


@cache
def update_counts() -> Counter[None]:
    """Return a live count of the steps of all optimizers since the first call.

    Read it as `counts[None]`. The `Counter` has no other key: it serves as a mutable integer.
    """
    counts: Counter[None] = Counter()

    def count(*_: object) -> None:
        counts[None] += 1

    register_optimizer_step_post_hook(count)
    return counts


@cache
def stepped_optimizers() -> WeakSet[Optimizer]:
    """Return a live set of all optimizers that have stepped since the first call."""
    stepped: WeakSet[Optimizer] = WeakSet()
    register_optimizer_step_post_hook(lambda optimizer, *_: stepped.add(optimizer))
    return stepped
