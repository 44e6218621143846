"""What `accelerate launch` and torchrun make of a process, and how to make up for it."""

import os
import signal
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

# Read before torch is imported, since the launcher may die during those seconds.
PARENT, STARTED = os.getppid(), time.monotonic()


def was_launched() -> bool:
    return "ACCELERATE_DYNAMO_MODE" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


def usable_cores() -> int:
    """Physical cores, within the limits of the CPU affinity and a container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(max(1, int(quota) // int(period)))
    return min(limits)


def launcher_chose_threads() -> bool:
    """Whether OMP_NUM_THREADS=1 is the launcher's default, and not the user's wish."""
    if not was_launched() or os.environ.get("OMP_NUM_THREADS") != "1":
        return False
    try:
        launcher = psutil.Process(PARENT)
        asked = any("num_cpu_threads" in word.replace("-", "_") for word in launcher.cmdline())
        return not asked and "OMP_NUM_THREADS" not in launcher.environ()
    except psutil.Error:
        return False


@cache
def stop_with_launcher() -> None:
    """A killed launcher leaves its processes running. Make them save and stop."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGTERM)

    if was_launched():
        parent = -1 if _adopted_by_init() else PARENT
        threading.Thread(target=watch, args=[parent], daemon=True).start()


def _adopted_by_init() -> bool:
    with suppress(psutil.Error):  # In a container, the launcher itself may be process 1.
        command = " ".join(psutil.Process(1).cmdline())
        return PARENT == 1 and not any(w in command for w in ("python", "accelerate", "torchrun"))
    return False


def wait_for_gloo() -> None:
    """Call it at exit. Otherwise a process on a busy machine can abort after a finished run.

    gloo's threads let go of a collective's tensors a moment after they have reported its end, and
    that needs the interpreter. If it is shutting down just then, it ends such a thread, which C++
    takes for an error. `destroy_process_group` does not stop the threads while anything refers to
    the group, and torch's own modules do. So this waits until none of them has work.
    """
    idle_looks, deadline = 0, time.monotonic() + 10
    while idle_looks < 3 and time.monotonic() < deadline:
        time.sleep(0.01)  # A thread that waits for the interpreter gets it now.
        is_busy = False
        for file in Path("/proc/self/task").glob("*/stat"):
            with suppress(OSError):
                is_busy |= b"(pt_gloo_runloop) R" in file.read_bytes()
        idle_looks = 0 if is_busy else idle_looks + 1
