"""Optimizers with a train and an eval mode, as the schedule-free ones have.

They train at one point and keep their result at another, and move the weights between the two.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainlib.distributed.fsdp import local_tensor
from trainlib.distributed.unwrapping import optimizers_in


def with_modes(*given: Any) -> list[Any]:
    """Those that have modes, among all optimizers that are given."""
    optimizers = [each for thing in given for each in optimizers_in(thing).values()]
    return [each for each in optimizers if hasattr(each, "train") and hasattr(each, "eval")]


@contextmanager
def in_eval_mode(optimizer: Any) -> Iterator[None]:
    """Afterwards the weights are as they were, exactly: the way there and back would round them."""
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    weights = [local_tensor(p).detach() for p in held if p.requires_grad or optimizer.state.get(p)]
    copies = [weight.to("cpu", copy=True) for weight in weights]
    was_training = optimizer.param_groups[0].get("train_mode", True)  # As `schedulefree` notes it.
    optimizer.eval()
    try:
        yield
    finally:
        optimizer.train() if was_training else optimizer.eval()
        for weight, copy in zip(weights, copies, strict=True):
            weight.copy_(copy)
