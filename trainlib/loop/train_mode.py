"""Put the parts of a model that train into train mode."""

from collections.abc import Iterator
from weakref import WeakSet

from torch import nn

from trainlib.optim.param_groups import is_norm

_woken: WeakSet[nn.Module] = WeakSet()


def wake_trained_parts(model: nn.Module) -> None:
    """Once for each model, put in train mode its parts that train and were left in eval mode, as
    `from_pretrained` leaves them. A norm layer that was itself set to eval stays so.
    """

    def asleep(module: nn.Module) -> Iterator[nn.Module]:
        for part in module.children():
            if part.training:
                yield from asleep(part)
            elif is_norm(part) or not any(p.requires_grad for p in part.parameters()):
                yield part

    if model.training and model not in _woken:
        modes = {module: module.training for part in asleep(model) for module in part.modules()}
        model.train()  # A class may have its own idea of that.
        for module, training in modes.items():  # The outer ones come first.
            module.train(training)
    _woken.add(model)
