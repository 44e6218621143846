"""This process's place among the others, and the signals that ask it to stop."""

import multiprocessing
import os
import signal
import sys
import threading
import time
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
