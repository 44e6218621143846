"""BatchNorm whose statistics are those of all processes' samples."""

import sys

from torch import nn

from trainlib.errors import UserError
from trainlib.internals.layers import BatchNorm


def sync_batchnorm(model: nn.Module) -> nn.Module:
    """The model with each BatchNorm replaced, or an error if that would make it another network."""
    timm = sys.modules.get("timm.layers")  # Its BatchNormAct2d holds an activation.
    known = [BatchNorm.forward, *([timm.BatchNormAct2d.forward] if timm else [])]
    shared: dict[nn.Module, nn.Module] = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if not isinstance(module, BatchNorm) or isinstance(module, nn.SyncBatchNorm):
            continue
        if getattr(module.forward, "__func__", None) not in known:
            raise UserError(
                f"train.sync_batchnorm would drop what the forward of {type(module).__name__} "
                f"({name}) adds to BatchNorm. Let that class hold a BatchNorm, and not be one."
            )
        convert = timm.convert_sync_batchnorm if timm else nn.SyncBatchNorm.convert_sync_batchnorm
        replacement = shared.setdefault(module, convert(module))
        if not name:
            return replacement
        model.set_submodule(name, replacement)
    return model
