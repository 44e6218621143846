"""This process's place among the others, and the signals that ask it to stop."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from typing import Any


def _signals(*names: str) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


# These ask for a stop only where nothing else has claimed them, as nohup does with SIGHUP.
OPTIONAL_SIGNALS = _signals("SIGHUP", "SIGUSR2", "SIGXCPU")


STOP_SIGNALS = _signals("SIGTERM", "SIGINT", "SIGUSR1") + OPTIONAL_SIGNALS


def joined_group() -> Any:
    """torch.distributed, once the processes have joined. A config error never imports torch."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def world_size() -> int:
    dist = joined_group()
    return int(dist.get_world_size()) if dist else 1


def rank() -> int:
    """This process's number. Before the processes have joined, what the launcher says."""
    if dist := joined_group():
        return int(dist.get_rank())
    return int(os.environ.get("RANK", 0)) if "TORCHELASTIC_RUN_ID" in os.environ else 0


def is_main() -> bool:
    return rank() == 0


def end_with_parent() -> None:
    """For a process that multiprocessing has started. A fork server is not its parent."""

    def watch(parent: Any, forked_from: int) -> None:
        while parent.is_alive() and os.getppid() == forked_from:
            time.sleep(0.1)
        os._exit(1)

    arguments = multiprocessing.parent_process(), os.getppid()
    threading.Thread(target=watch, args=arguments, daemon=True).start()
