"""Settings for glibc's allocator. A `MALLOC_*` variable in the environment turns them off."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def _set(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc" and not any(n.startswith("MALLOC_") for n in os.environ):
        ctypes.CDLL(None).mallopt(option, value)


def keep_freed_memory() -> None:
    """glibc hands each step's activations back to the system, and faults them in again."""
    _set(_TRIM_THRESHOLD, 2**30)
    _set(_MMAP_THRESHOLD, 2**25)  # The most that it takes.


def return_large_blocks() -> None:
    """In a loader worker, freed batches leave holes that are never filled, so the heap grows."""
    _set(_MMAP_THRESHOLD, 2**20)
