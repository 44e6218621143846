"""Sync the gradients at each `backward` of a step that was written for one process."""

import math
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainlib.distributed.collectives import gather
from trainlib.distributed.gradients import on_gradient, sync_gradients
from trainlib.internals.tensors import call_after_backward, frame_of


@contextmanager
def syncing_each_backward(parameters: list[Tensor], share: float) -> Iterator[Callable[[], Any]]:
    """Inside, these gradients are whole when a `backward` returns that all processes call.

    A process may call it where the others do not, as in a loop that ends early. It then keeps its
    own gradients, and the others wait for it. So must the caller, with the function that this
    yields, before it syncs the rest. To sync a gradient again does not change it.
    """
    reached: set[int] = set()
    thread = threading.get_ident()  # A GPU's backward pass runs on another.

    def meet(place: list[float]) -> list[int]:
        """The parameters to sync: none, if this process is behind the others."""
        while True:
            places, indices = zip(*gather((place, reached)), strict=True)
            if place == min(places):
                reached.clear()
                return sorted(set().union(*indices)) if place == max(places) else []

    @torch.no_grad()
    def sync() -> None:
        lines = [float(line) for _, line in traceback.walk_stack(frame_of(thread))]
        sync_gradients([parameters[index] for index in meet(lines[::-1])], share=share)

    def note(index: int, _: Tensor) -> None:
        if not reached:
            call_after_backward(sync)
        reached.add(index)

    wait_for_the_others = partial(meet, [math.inf])
    with ExitStack() as handles:
        for index, parameter in enumerate(parameters):
            handles.enter_context(on_gradient(parameter, partial(note, index)))
        yield wait_for_the_others
    wait_for_the_others()
