"""Signals and the time limit set a flag. The loop then stops, on all processes at one step."""

import faulthandler
import os
import signal
import socket
import threading
import time
from contextlib import ExitStack, suppress
from functools import cache
from math import inf
from types import FrameType
from typing import Any, Self

from trainlib.distributed import launcher
from trainlib.distributed.collectives import Poll
from trainlib.distributed.processes import OPTIONAL_SIGNALS, STOP_SIGNALS, rank, world_size
from trainlib.errors import Interrupted
from trainlib.intervals import Interval, to_seconds
from trainlib.loop.hooks import Hooks, add_job
from trainlib.report.console import tolerating_closed_terminal

_TIME_IS_UP = 1000  # Not the number of any signal.
_TRY_AGAIN_LATER = 75  # The exit status EX_TEMPFAIL.
_TICK = 0.5  # Seconds.
_SHOW_AFTER = 3.0  # Seconds. After SIGTERM, `accelerate launch` waits only 5.


@cache
def _separate_forks() -> None:
    """Keep the signals of a forked child from passing for those of this process."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


class Interrupts:
    """Inside its `with` block, a signal to stop raises `Interrupted` at the next safe moment.

    That is after a step, or after a batch of a validation. A process that is slow to get there
    shows its stack, and a second Ctrl-C ends it at once. The signals are listed in docs/runs.md.

    Args:
        hooks: The hooks that `train_one_epoch` and `evaluate` are given. Make this before you add
            other jobs, so that a stop does not wait for them.
        time_limit: Also stop this long after the launch. It must be a time, such as "90s" or "2h".
    """

    def __init__(self, hooks: Hooks, *, time_limit: Interval | None = None) -> None:
        self._limit = None if time_limit is None else to_seconds(time_limit, "time limit")
        self._poll = Poll()
        self._signal = 0  # The number of the first signal that has come.
        self._has_stepped = False
        self._has_peers = world_size() > 1
        self._previous_handlers: dict[int, Any] = {}
        self._closing = ExitStack()
        self.has_stopped = threading.Event()
        if self._limit:
            hooks.on("step:after")(self._mark_stepped)
        hooks.on("eval:between_batches")(self.stop_if_asked)
        add_job(hooks, self.stop_if_asked, self._may_be_asked)

    def __enter__(self) -> Self:
        self._has_peers = world_size() > 1  # They may have joined since.
        if threading.current_thread() is threading.main_thread():
            # An optional signal such as SIGHUP is left alone if other code handles or ignores it.
            numbers = [
                number
                for number in STOP_SIGNALS
                if number not in OPTIONAL_SIGNALS or signal.getsignal(number) == signal.SIG_DFL
            ]
            self._start_watching()
            self._closing.enter_context(tolerating_closed_terminal())
            self._previous_handlers = {
                number: signal.signal(number, self._handle_signal) for number in numbers
            }
        return self

    def _start_watching(self) -> None:
        """Start the thread that shows where a process hangs after it was asked to stop.

        Python's handlers do not run while compiled code does, so the thread learns of each signal
        from a socket, to which the interpreter writes its number at once.
        """
        _separate_forks()
        reader, writer = map(self._closing.enter_context, socket.socketpair())
        reader.setblocking(False)
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        self._closing.callback(signal.set_wakeup_fd, previous)
        self.has_stopped = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[reader], daemon=True)
        watcher.start()
        self._closing.callback(watcher.join)  # It refers to the model, by way of the hooks.
        self._closing.callback(self.has_stopped.set)

    def _watch(self, signals: socket.socket) -> None:
        """Print all stacks if a stop takes long, and exit at a second Ctrl-C in compiled code."""
        received: set[int] = set()
        waited = 0.0
        while not self.has_stopped.wait(_TICK):
            with suppress(OSError):  # No signal has come.
                numbers = self._previous_handlers.keys() & set(signals.recv(4096))
                if signal.SIGINT in numbers & received and not self._signal:
                    # This is a second Ctrl-C, and `_handle_signal` has not even seen the first.
                    os._exit(130)
                received |= numbers
            if received or self._is_late():
                waited += _TICK
            if waited == _SHOW_AFTER:
                with suppress(OSError):  # Past Python's streams, whose locks may be held.
                    os.write(2, b"Process %d will save and stop once it is past this:\n" % rank())
                    faulthandler.dump_traceback(2)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        self._closing.close()

    def _handle_signal(self, number: int, _: FrameType | None) -> None:
        """Handle a signal: remember it, for the next call of `stop_if_asked`."""
        if number == signal.SIGINT:  # Leave a second Ctrl-C to the system: it ends even a hang.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            # torchrun passes a second Ctrl-C on as SIGTERM, so that must end the process too. But
            # for a single process, `accelerate launch` sends SIGTERM right after the first Ctrl-C.
            if "TORCHELASTIC_RUN_ID" in os.environ:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._signal = self._signal or number

    def _may_be_asked(self, _: object) -> bool:
        """Return whether `stop_if_asked` has to run after this step.

        A single process without a time limit can leave it out until a signal has come.
        """
        return bool(self._signal or self._has_peers or self._limit)

    def _mark_stepped(self) -> None:
        self._has_stepped = True

    def _is_late(self) -> bool:
        """Return whether the time limit is up. It waits for a step, so each launch gets further."""
        return self._has_stepped and time.monotonic() - launcher.STARTED >= (self._limit or inf)

    def stop_if_asked(self) -> None:
        """Raise `Interrupted` if a stop is due. It runs as a job, on all processes together."""
        reason = self._signal or (_TIME_IS_UP if self._is_late() else 0)
        if self._has_peers:
            reason = self._poll(reason)
        if not reason:
            return
        self.has_stopped.set()
        if reason == _TIME_IS_UP:
            raise Interrupted("the time limit", _TRY_AGAIN_LATER)
        raise Interrupted(signal.Signals(reason).name, 128 + reason)


def should_stop() -> bool:
    """Return whether a signal such as SIGTERM has asked a custom training loop to save and stop.

    Call it on all processes after each update. They all get True at the same step, and from then
    on. From its first call, those signals no longer end the process by themselves.
    """
    interrupts = _for_the_whole_process()
    if not interrupts.has_stopped.is_set():
        with suppress(Interrupted):
            interrupts.stop_if_asked()
    return interrupts.has_stopped.is_set()


@cache
def _for_the_whole_process() -> Interrupts:
    """Return the one `Interrupts` of `should_stop`, whose `with` block never ends."""
    return Interrupts(Hooks()).__enter__()
