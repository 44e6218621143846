"""Copies between the host and a device, for which the host waits as seldom as it can."""

from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

# A smaller copy takes less time than it takes to switch streams.
_MIN_BYTES_FOR_STREAM = 2**20


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on the device. A copy to a CUDA device does not block the host."""
    if device.type == "mps" and tensor.layout == torch.strided:
        if tensor.dtype == torch.float64:  # MPS has no float64.
            tensor = tensor.float()
        # On MPS, torch can give BatchNorm a wrong gradient in channels-last.
        return tensor.to(device, memory_format=torch.contiguous_format)
    if device.type != "cuda" or not _can_be_pinned(tensor):
        return tensor.to(device)
    pinned = tensor.pin_memory()  # It costs nothing if the loader's thread has done so.
    if pinned.nbytes < _MIN_BYTES_FOR_STREAM:
        return pinned.to(device, non_blocking=True)
    # The host runs ahead of the GPU, so on a stream of its own the copy overlaps the previous step.
    copy_stream = _copy_stream(device)
    compute_stream = torch.cuda.current_stream(device)
    with torch.cuda.stream(copy_stream):
        on_device = pinned.to(device, non_blocking=True)
    compute_stream.wait_stream(copy_stream)
    on_device.record_stream(compute_stream)  # Its memory is not reused while the step needs it.
    return on_device


def _can_be_pinned(tensor: Tensor) -> bool:
    """Return whether `pin_memory` works: on a dense CPU tensor that is not an expanded view."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return tensor.is_cpu and is_dense and 0 not in tensor.stride()


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def wait_for_copies(sources: Iterable[Tensor]) -> None:
    """Wait for non-blocking copies of these tensors to the host, once for each of their GPUs."""
    for device in {tensor.device for tensor in sources if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
