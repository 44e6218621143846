"""This process's place among the others, and the signals that ask it to stop."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any


def _signals(*names: str) -> list[int]:
    """Return those of the named signals that this system has."""
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


# These ask for a stop only where nothing else has claimed them, as nohup does with SIGHUP.
OPTIONAL_SIGNALS = _signals("SIGHUP", "SIGUSR2", "SIGXCPU")
STOP_SIGNALS = _signals("SIGTERM", "SIGINT", "SIGUSR1") + OPTIONAL_SIGNALS


def joined_group() -> Any:
    """Return the module `torch.distributed` once the processes have joined, and before that None.

    This does not import torch, so that a mistake in a config is reported without that wait.
    """
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def world_size() -> int:
    """Return the number of processes, which is 1 until they have joined."""
    dist = joined_group()
    return int(dist.get_world_size()) if dist else 1


def rank() -> int:
    """Return this process's number. Until the processes have joined, it is the launcher's."""
    dist = joined_group()
    if dist:
        return int(dist.get_rank())
    return int(os.environ.get("RANK", 0)) if "TORCHELASTIC_RUN_ID" in os.environ else 0


def is_main() -> bool:
    return rank() == 0


def end_with_parent() -> None:
    """Make this process, which `multiprocessing` has started, exit when its starter is gone."""
    # Watch both the starter and the parent: with a fork server, the parent is that server.
    starter: Any = multiprocessing.parent_process()
    parent_pid = os.getppid()

    def watch() -> None:
        while starter.is_alive() and os.getppid() == parent_pid:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def wait_for_gloo(pause: float = 0.01) -> None:
    """Return once gloo's threads were idle after three pauses in a row, or after 1,000 pauses.

    They let go of a collective's tensors a moment after they have reported its end, and that needs
    the interpreter. If it is shutting down just then, it ends such a thread, which aborts the
    process. And if Python 3.11 forks just then, the child waits for ever for that thread's lock.
    `destroy_process_group` does not stop the threads while anything refers to the group, and
    torch's own modules do.
    """
    idle_checks = 0
    for _ in range(1000):
        time.sleep(pause)  # A thread that waits for the interpreter gets it now.
        idle_checks += 1
        for file in Path("/proc/self/task").glob("*/stat"):
            with suppress(OSError):
                if b"(pt_gloo_runloop) R" in file.read_bytes():  # R is the state "running".
                    idle_checks = 0
        if idle_checks == 3:
            return
