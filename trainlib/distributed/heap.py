"""Settings for glibc's allocator. A `MALLOC_*` variable in the environment turns them off."""

import ctypes
import os
import platform

# The numbers of two options of `mallopt`.
_TRIM_THRESHOLD = -1  # Free memory beyond this many bytes goes back to the system.
_MMAP_THRESHOLD = -3  # A block of this many bytes goes back to the system as soon as it is freed.


def _set(option: int, value: int) -> None:
    is_set_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_set_by_user:
        ctypes.CDLL(None).mallopt(option, value)


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse.

    Otherwise each step's activations go back to the system, and the next step pays for page faults.
    """
    _set(_TRIM_THRESHOLD, 2**30)
    _set(_MMAP_THRESHOLD, 2**25)  # The largest value that glibc accepts.


def return_large_blocks() -> None:
    """Make glibc return large freed blocks to the system at once.

    Otherwise a loader worker's freed batches leave holes that are never filled, and its heap grows.
    """
    _set(_MMAP_THRESHOLD, 2**20)
