"""Put the parts of a model that train into train mode."""

from collections.abc import Iterator
from weakref import WeakSet

from torch import nn

from trainlib.optim.param_groups import is_norm

_models_seen: WeakSet[nn.Module] = WeakSet()


def set_trainable_to_train_mode(model: nn.Module) -> None:
    """Put trainable submodules that were left in eval mode into train mode.

    `from_pretrained` returns a module in eval mode, which stays so inside a new model. Frozen
    submodules keep their modes, and so does a norm layer that was itself set to eval. Only the
    first call for a model has an effect, so a mode that the user sets later stays. A model that is
    itself in eval mode is left alone.
    """
    if model.training and model not in _models_seen:
        modes_to_keep = dict(_frozen_modes(model))
        model.train()  # On the whole model, since its class may override `train`.
        for module, training in modes_to_keep.items():  # Parents come before their children.
            module.train(training)
    _models_seen.add(model)


def _frozen_modes(parent: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
    """Yield the modules whose modes must survive `train()`, each with its current mode.

    The search stops at each outermost submodule in eval mode. If that is a norm layer or has no
    trainable parameter, its mode is taken to be deliberate, and it is yielded with all inside it.
    """
    for child in parent.children():
        if child.training:
            yield from _frozen_modes(child)
        elif is_norm(child) or not any(p.requires_grad for p in child.parameters()):
            for module in child.modules():
                yield module, module.training
