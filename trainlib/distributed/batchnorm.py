"""BatchNorm whose statistics are those of all processes' samples."""

import sys
from collections.abc import Callable

from torch import nn

from trainlib.errors import UserError
from trainlib.internals.layers import BatchNorm


def sync_batchnorm(model: nn.Module) -> nn.Module:
    """Replace each BatchNorm with a SyncBatchNorm, and return the model.

    A subclass with a `forward` of its own is refused, since its replacement would lose that.
    """
    timm = sys.modules.get("timm.layers")  # Its BatchNormAct2d holds an activation.
    known_forwards = [BatchNorm.forward]
    convert: Callable[[nn.Module], nn.Module] = nn.SyncBatchNorm.convert_sync_batchnorm
    if timm:
        known_forwards.append(timm.BatchNormAct2d.forward)
        convert = timm.convert_sync_batchnorm
    replacements: dict[nn.Module, nn.Module] = {}  # So that a shared layer stays shared.
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if not isinstance(module, BatchNorm) or isinstance(module, nn.SyncBatchNorm):
            continue
        if getattr(module.forward, "__func__", None) not in known_forwards:
            raise UserError(
                f"train.sync_batchnorm would drop what the forward of {type(module).__name__} "
                f"({name}) adds to BatchNorm. Let that class hold a BatchNorm, and not be one."
            )
        replacement = replacements.setdefault(module, convert(module))
        if not name:  # The model itself is a BatchNorm.
            return replacement
        model.set_submodule(name, replacement)
    return model
