"""Optimizers with a train and an eval mode, as the schedule-free ones have.

They train at one point and keep their result at another. `train()` and `eval()` move the model's
weights between the two.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainlib.distributed.fsdp import local_tensor
from trainlib.distributed.unwrapping import optimizers_in, parameters_of

# An `Optimizer` that also has `train()` and `eval()`, which Python's types cannot express.
OptimizerWithModes = Any


def optimizers_with_modes(*objects: object) -> list[OptimizerWithModes]:
    """Return those optimizers among the objects, or inside combined ones, that have modes."""
    return [
        optimizer
        for candidate in objects
        for optimizer in optimizers_in(candidate).values()
        if hasattr(optimizer, "train") and hasattr(optimizer, "eval")
    ]


@contextmanager
def in_eval_mode(optimizer: OptimizerWithModes) -> Iterator[None]:
    """Put an optimizer in eval mode for a `with` block, then restore its mode and the weights.

    The weights are restored from a copy, since moving them there and back would round them.
    """
    weights = [
        local_tensor(parameter).detach()
        for parameter in parameters_of(optimizer)
        if parameter.requires_grad or optimizer.state.get(parameter)  # No other one can move.
    ]
    backups = [weight.to("cpu", copy=True) for weight in weights]
    was_training = optimizer.param_groups[0].get("train_mode", True)  # `schedulefree`'s key.
    optimizer.eval()
    try:
        yield
    finally:
        if was_training:
            optimizer.train()
        else:
            optimizer.eval()  # A hook may have changed the mode within the block.
        for weight, backup in zip(weights, backups, strict=True):
            weight.copy_(backup)
