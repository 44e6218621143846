"""Do some work in a copy of this process, so that it leaves no trace here."""

import os
import signal
import stat
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import torch

T = TypeVar("T")

_PATIENCE = 60  # Seconds. A fork can hang on a lock that another thread held.


def in_a_fork(work: Callable[[], T]) -> T | None:
    """The work's result, or None if it fails or the system cannot fork."""
    if not hasattr(os, "fork"):
        return None
    with suppress(OSError, EOFError), ExitStack() as afterwards:
        for descriptor, offset in _read_offsets().items():  # The fork shares those.
            afterwards.callback(os.lseek, descriptor, offset, os.SEEK_SET)
        reader, writer = map(afterwards.enter_context, Pipe(duplex=False))
        # Python and tokenizers would both warn of their threads.
        with (
            warnings.catch_warnings(action="ignore"),
            patch.dict(os.environ, TOKENIZERS_PARALLELISM="false"),
        ):
            if not (child := os.fork()):
                _work_and_exit(work, writer)
        afterwards.callback(os.waitpid, child, 0)
        afterwards.callback(os.kill, child, signal.SIGKILL)
        writer.close()
        result: T | None = reader.recv() if reader.poll(_PATIENCE) else None
        return result
    return None


def _work_and_exit(work: Callable[[], Any], writer: Any) -> None:
    try:
        nothing = os.open(os.devnull, os.O_WRONLY)
        for stream in (1, 2):
            os.dup2(nothing, stream)
        torch.set_num_threads(1)
        writer.send(work())
    finally:
        os._exit(0)


def _read_offsets() -> dict[int, int]:
    """Where each file that is open, and not only for writing, stands."""
    import fcntl  # Only where there is fork.

    offsets = {}
    for descriptor in [int(entry.name) for entry in Path("/dev/fd").iterdir()]:
        with suppress(OSError):
            is_read = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if descriptor > 2 and is_read and stat.S_ISREG(os.fstat(descriptor).st_mode):
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets
