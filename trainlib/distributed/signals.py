"""Note the signals that ask a process to stop, so that it can stop at a safe moment."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from trainlib.distributed import launcher
from trainlib.distributed.processes import OPTIONAL_SIGNALS, STOP_SIGNALS

_ECHO_SECONDS = 1.0


def is_interactive() -> bool:
    """Return whether this is a notebook or a prompt, which no Ctrl-C may end."""
    return hasattr(sys, "ps1")  # IPython sets it too.


class StopSignals:
    """Between `install` and `uninstall`, a signal such as SIGTERM is noted and ends nothing.

    Attributes:
        first: The number of the first signal that has come, or 0.
        is_repeated: Whether a second one has come.
        after_signal: Called inside the handler, once the signal is noted.
        previous: The handlers that were replaced, by signal.
    """

    def __init__(self) -> None:
        self.first = 0
        self.is_repeated = False
        self.after_signal: Callable[[], None] = lambda: None
        self.previous: dict[int, Any] = {}
        self._first_time = 0.0

    def install(self) -> None:
        """Take over the signals. Only the main thread can, so any other does nothing."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in STOP_SIGNALS:
            # An optional signal such as SIGHUP is left alone if other code handles or ignores it.
            if number not in OPTIONAL_SIGNALS or signal.getsignal(number) == signal.SIG_DFL:
                self.previous[number] = signal.signal(number, self._handle)

    def catch_second_ctrl_c(self) -> None:
        """Once all is saved, handle a second Ctrl-C too, so that it spares the calling program."""
        if signal.SIGINT in self.previous:
            signal.signal(signal.SIGINT, self._handle)

    def uninstall(self) -> None:
        while self.previous:
            signal.signal(*self.previous.popitem())

    def pass_on(self, *, in_handler: bool) -> None:
        """Uninstall, and give the first signal to the handler that it was meant for, if any.

        Without one, a call from inside our own handler ends the process.
        """
        number = self.first
        handler = self.previous.get(number)
        self.first = 0
        self.uninstall()
        if callable(handler):
            handler(number, None)  # Python's own, for Ctrl-C, raises KeyboardInterrupt.
        elif in_handler:  # The line that was running might swallow an exception.
            with suppress(OSError, RuntimeError):  # It may be the one that writes to stdout.
                sys.stdout.flush()
            os._exit(128 + number)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            # Leave a second Ctrl-C to the system, which ends even a hang. A notebook would lose
            # all its variables that way, so there it raises KeyboardInterrupt.
            second = signal.default_int_handler if is_interactive() else signal.SIG_DFL
            signal.signal(signal.SIGINT, second)
            # torchrun passes a second Ctrl-C on as SIGTERM, so that must end the process too. But
            # for a single process, `accelerate launch` sends SIGTERM right after the first Ctrl-C.
            if "TORCHELASTIC_RUN_ID" in os.environ:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self.first:
            # A launcher that got the signal too passes it on, and that is no second request.
            if launcher.was_launched() and time.monotonic() - self._first_time < _ECHO_SECONDS:
                return
            self.is_repeated = True
        else:
            self.first = number
            self._first_time = time.monotonic()
            # The signal may have killed a DataLoader's workers. torch would then raise an error
            # from its handler of SIGCHLD, at whatever line is running.
            if hasattr(signal, "SIGCHLD"):
                self.previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)
        self.after_signal()
