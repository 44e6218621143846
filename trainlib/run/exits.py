"""How a script ends: a short message for our errors, and a traceback for all others."""

import atexit
import gc
import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from trainlib.distributed.processes import joined_group, rank, world_size
from trainlib.errors import Interrupted, RunError, UserError, escape_controls, hide_secrets

OUT_OF_MEMORY = "MemoryError|can't allocate memory|out of memory"
# For errors of torch's whose remedy is one of our settings.
_ADVICE = {
    OUT_OF_MEMORY: "Out of memory. Lower --train.micro_batch_size or --eval.batch_size.",
    "Timed out waiting|Application timeout|Dist(Network|Store|Backend)Error.*[Tt]ime(d )?out": (
        "Another process did not answer within train.timeout. It may hang, or its machine or the "
        "network may be down. Run the command again, and the run continues."
    ),
    "mark a variable ready only once|marked as ready twice": (
        "DDP got a parameter's gradient twice, or after it had counted it as unused. With gradient "
        "checkpointing, pass use_reentrant=False; or set --train.ddp.find_unused_parameters false, "
        "or --train.ddp.static_graph true if a checkpointed layer runs twice in a pass."
    ),
    "Expected more than 1 value per channel": (
        "BatchNorm got a batch of one sample. Set --train.drop_last true, or another batch size."
    ),
}


@contextmanager
def clean_exit() -> Iterator[None]:
    """End a script with a short message and an exit status. Put all of it in this `with` block.

    The status is 2 for a `UserError`, 1 for a `RunError`, 128 plus the signal for an interruption,
    and 75 for the time limit. Any other error keeps its traceback.
    """
    atexit.register(_skip_last_collections)
    try:
        yield
    except Interrupted as stop:
        _exit(stop.exit_status)
    except KeyboardInterrupt:
        _exit(130)
    except (UserError, RunError) as error:
        if rank():  # So that an error of all processes is printed once: the launcher ends the rest.
            time.sleep(3)
        message = "\n".join([f"error: {error}", *getattr(error, "__notes__", [])])
        _exit(2 if isinstance(error, UserError) else 1, message)
    except Exception as error:
        advice = [
            f"error: {text}" for sign, text in _ADVICE.items() if re.search(sign, repr(error))
        ]
        if world_size() == 1 and not advice:
            raise
        if re.search("Connection (closed|reset) by peer", str(error)):
            _exit(1, "error: another process has ended. Its own message says why.")
        _exit(1, traceback.format_exc() + "".join(advice))
    if world_size() > 1:
        joined_group().destroy_process_group()


def _skip_last_collections() -> None:
    """Spare Python half a second of collecting torch's objects at its exit, if no file is open.

    Only a collection finalises the objects in a module's globals. That may flush a user's file.
    """
    with suppress(psutil.Error):
        if all(file.fd in (0, 1, 2) for file in psutil.Process().open_files()):
            gc.freeze()


def _exit(status: int, message: str = "") -> None:
    """Print the message to stderr, and end this process with the status."""
    with suppress(OSError):  # The launcher, which reads our output, may be gone.
        sys.stdout.flush()
        if message:
            prefix = f"[process {rank()}] " if rank() else ""
            print(prefix + escape_controls(hide_secrets(message)), file=sys.stderr, flush=True)
    if world_size() > 1:  # An orderly exit can wait for ever for the other processes.
        os._exit(status)
    raise SystemExit(status)
