"""Sync the gradients at each `backward` of a step that was written for one process.

Why this reads the stack: processes may call `backward` a different number of times, as in a search
that ends sooner on one of them. To pair their calls by count would then add one process's search
gradient to another's training gradient, without an error. Nothing is passed to `backward` that
tells the two apart. So a call is known by its position in the code: the line numbers of its stack,
outermost first. A process whose position is lower is taken to be behind the others.
"""

import math
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from trainlib.distributed.collectives import gather
from trainlib.distributed.gradients import on_gradient, sync_gradients
from trainlib.internals.tensors import call_after_backward, frame_of


@contextmanager
def syncing_each_backward(parameters: list[Tensor], share: float) -> Iterator[Callable[[], object]]:
    """Sync the parameters' gradients at the end of each `backward` that all processes call.

    A process that calls it where the others do not keeps its own gradients, and the others wait.
    To sync a gradient again does not change it, since the shares add up to 1.

    Args:
        parameters: The same list on all processes.
        share: This process's fraction of the step's items.

    Yields:
        A function that waits until no process has a further `backward` to call. Call it before any
        other collective.
    """
    reached: set[int] = set()  # The indices of the parameters that this backward pass has reached.
    caller_thread = threading.get_ident()  # On a GPU, the backward pass runs on another thread.

    def wait_at(position: Sequence[float]) -> list[int]:
        """Wait until no process is behind this one, and return the indices to sync."""
        while True:
            positions, reached_by_process = zip(*gather((position, reached)), strict=True)
            if position == min(positions):
                break
        reached.clear()
        if position < max(positions):  # The others have skipped this `backward`.
            return []
        return sorted(set().union(*reached_by_process))

    @torch.no_grad()
    def sync() -> None:
        lines = [line for _, line in traceback.walk_stack(frame_of(caller_thread))]
        indices = wait_at(lines[::-1])
        sync_gradients([parameters[index] for index in indices], share=share)

    def mark_reached(index: int, _: Tensor) -> None:
        if not reached:
            call_after_backward(sync)
        reached.add(index)

    wait_for_the_others = partial(wait_at, [math.inf])  # A position after every line.
    with ExitStack() as handles:
        for index, parameter in enumerate(parameters):
            handles.enter_context(on_gradient(parameter, partial(mark_reached, index)))
        yield wait_for_the_others
    wait_for_the_others()
