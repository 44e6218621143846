"""Ends a process that has been asked to stop, and hangs before it can save."""

import multiprocessing
import os
import select
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from trainlib.distributed import launcher
from trainlib.distributed.launcher import STACK_SIGNAL, rank
from trainlib.internals import main_thread_frame

# Seconds. Batches that are known to be slow get a multiple of their own time.
SHOW_AFTER, END_AFTER = 3.0, 30.0
FIRST_OF_ITS_KIND = 120.0  # A launch's first step or validation batch may compile, or just be slow.
_TICK = 0.2
# Inside these, a safe moment is at most one batch away. Other work may rightly take long.
_BATCH_WORK = {"run_step", "global_batches", "_sweep_batch", "stop_if_asked"}


class Watchdog:
    """A thread that watches `turns()`: the steps and the validation batches of this launch.

    `noted()` is the name of the signal that the loop is about to stop for, or "".
    """

    def __init__(
        self,
        turns: Callable[[], tuple[int, int]],
        noted: Callable[[], str],
        signals: list[int],
        time_limit: float | None,
        timeout: float,
    ) -> None:
        self._turns, self._noted = turns, noted
        self._signals, self._limit, self._timeout = signals, time_limit, timeout
        # Python's own handlers wait for the main thread, which may be stuck in compiled code.
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._previous = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        signal.set_wakeup_fd(self._previous)
        self._writer.shutdown(socket.SHUT_WR)
        self._thread.join()
        self._reader.close()
        self._writer.close()

    def _watch(self) -> None:
        turns, turned_at, longest = self._turns(), time.monotonic(), 0.0
        reason, work, since, has_shown = "", None, 0.0, False
        while (received := self._receive()) is not None:
            now = time.monotonic()
            if self._turns() != turns:
                longest = max(longest, now - turned_at)
                turns, turned_at = self._turns(), now
                reason = self._noted()  # A signal that the loop has not seen was a forked child's.
            is_late = self._limit is not None and now - launcher.STARTED >= self._limit
            if not (reason := reason or received or ("the time limit" if is_late else "")):
                continue
            stack = traceback.extract_stack(main_thread_frame())
            functions = {frame.name for frame in stack}
            is_in_a_batch = not _BATCH_WORK.isdisjoint(functions)
            if work != (turns, is_in_a_batch):  # It has moved on, so the wait starts anew.
                work, since, has_shown = (turns, is_in_a_batch), now, False

            show_after, end_after = END_AFTER, self._timeout
            if is_in_a_batch:
                is_timed = turns[1] if "evaluate" in functions else turns[0]
                show_after = max(SHOW_AFTER, 3 * longest)
                end_after = max(END_AFTER if is_timed else FIRST_OF_ITS_KIND, 10 * longest)
            if not has_shown and now - since > min(show_after, end_after):
                has_shown = True
                _show(reason, stack, since + end_after - now)
            if now - since > end_after:
                _say(f"error: it hangs, so {reason} ends it unsaved.")
                os._exit(1)

    def _receive(self) -> str | None:
        """The name of a signal that asks for a stop, or "" after a while. None once closed."""
        if not select.select([self._reader], [], [], _TICK)[0]:
            return ""
        if not (numbers := self._reader.recv(64)):
            return None
        return next((signal.Signals(n).name for n in numbers if n in self._signals), "")


def _show(reason: str, stack: traceback.StackSummary, seconds_left: float) -> None:
    _say(
        f"warning: {reason} has asked the run to stop, but it cannot save while it is here:\n"
        + "".join(traceback.format_list(stack[-12:]))
        + f"If it is still there in {max(seconds_left, 0):.0f} s, it ends without saving."
    )
    for worker in multiprocessing.active_children() if STACK_SIGNAL else ():
        with suppress(OSError):
            os.kill(worker.pid or os.getpid(), STACK_SIGNAL)


def _say(text: str) -> None:
    """Past Python's streams, whose locks the main thread may hold."""
    with suppress(OSError):
        prefix = f"[process {rank()}] " if rank() else ""
        os.write(2, f"{prefix}{text}\n".encode(errors="backslashreplace"))
