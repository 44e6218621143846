"""Copies between the host and a device, for which the host waits as seldom as it can."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

# Bytes. A smaller copy takes less time than it takes to switch streams.
_WORTH_A_STREAM = 2**20


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device."""
    if device.type == "mps" and tensor.layout == torch.strided:
        # It has no float64. For the layout, see `Recipe.build_model`.
        tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
        return tensor.to(device, memory_format=torch.contiguous_format)
    if device.type != "cuda" or not _can_be_pinned(tensor):
        return tensor.to(device)
    pinned = tensor.pin_memory()  # It costs nothing if the loader's thread has done so.
    if pinned.nbytes < _WORTH_A_STREAM:
        return pinned.to(device, non_blocking=True)
    # The host runs ahead of the GPU, so on a stream of its own the copy overlaps the previous step.
    stream, compute = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(stream):
        copied = pinned.to(device, non_blocking=True)
    compute.wait_stream(stream)
    copied.record_stream(compute)
    return copied


def _can_be_pinned(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.is_cpu and is_dense and 0 not in tensor.stride()  # An expanded one cannot be.


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def wait_for_copies(sources: Iterable[Tensor]) -> None:
    """After non-blocking copies of these tensors to the host: one wait for each of their GPUs."""
    for device in {tensor.device for tensor in sources if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
