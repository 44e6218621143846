"""torch's copy-on-write clones, which share a tensor's memory until something may write to it."""

from contextlib import suppress

import torch
from torch import Tensor


def lazy_clone(tensor: Tensor) -> Tensor:
    """Return a clone that is copied only once something asks to write to `tensor` or to a view.

    At that moment `tensor` moves to new memory, and the clone keeps the old. A NumPy array would
    not follow that move, so a tensor that has had one is copied at once. So is one whose memory is
    not torch's own, such as a mapped file.
    """
    if tensor.untyped_storage().resizable():  # `numpy()` turns that off.
        with suppress(RuntimeError):
            return torch._lazy_clone(tensor)
    return tensor.clone()


def is_still_shared(tensor: Tensor, clone: Tensor) -> bool:
    """Return whether a lazy clone is not yet copied. `data_ptr` itself would cause the copy."""
    address = torch._C._data_address  # type: ignore[attr-defined]
    return bool(address(tensor) == address(clone))
