"""Detect `accelerate launch` and torchrun, and work around how they start and stop a process."""

import os
import signal
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

# Read before torch is imported, since the launcher may die during those seconds.
PARENT = os.getppid()
STARTED = time.monotonic()  # A run's time limit counts from here.


def was_launched() -> bool:
    """Return whether `accelerate launch` or torchrun has started this process."""
    return "ACCELERATE_DYNAMO_MODE" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


@cache
def launcher_command() -> list[str]:
    """Return the launcher's command line, or an empty list if it died before the first call."""
    try:
        return psutil.Process(PARENT).cmdline()
    except psutil.Error:
        return []


def usable_cores() -> int:
    """Return the number of physical cores, within the CPU affinity and a container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # With no limit, the quota is "max".
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(max(1, int(quota) // int(period)))
    return min(limits)


def launcher_chose_threads() -> bool:
    """Return whether OMP_NUM_THREADS=1 is the launcher's default, and not the user's wish."""
    if not was_launched() or os.environ.get("OMP_NUM_THREADS") != "1":
        return False
    if any("num_cpu_threads" in word.replace("-", "_") for word in launcher_command()):
        return False
    try:
        return "OMP_NUM_THREADS" not in psutil.Process(PARENT).environ()
    except psutil.Error:
        return False


@cache
def stop_with_launcher() -> None:
    """Send this process SIGTERM once its launcher is gone, so that it saves and stops.

    A killed launcher would leave it running. The cache makes further calls do nothing.
    """

    def watch() -> None:
        while not is_orphan and os.getppid() == PARENT:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGTERM)

    if was_launched():
        launcher_command()  # The message at the stop quotes it, so read it while we can.
        is_orphan = _adopted_by_init()
        threading.Thread(target=watch, daemon=True).start()


def _adopted_by_init() -> bool:
    """Return whether the launcher had died before `PARENT` was read."""
    with suppress(psutil.Error):  # In a container, the launcher itself may be process 1.
        command = " ".join(psutil.Process(1).cmdline())
        init_is_launcher = any(word in command for word in ("python", "accelerate", "torchrun"))
        return PARENT == 1 and not init_is_launcher
    return False
