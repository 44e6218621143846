"""Signals and the time limit set a flag. The loop then stops, on all processes at one step."""

import faulthandler
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from math import inf
from typing import Self

from trainlib.distributed import launcher
from trainlib.distributed.collectives import Poll, gather
from trainlib.distributed.processes import rank, world_size
from trainlib.distributed.signals import StopSignals, is_interactive
from trainlib.errors import Interrupted
from trainlib.intervals import Interval, to_seconds
from trainlib.loop.hooks import Hooks, Injected, add_job
from trainlib.report.console import tolerating_closed_terminal

_TIME_IS_UP = 1000  # Not the number of any signal.
_TRY_AGAIN_LATER = 75  # The exit status EX_TEMPFAIL.
# The jobs of train.py that cannot change the next update. Checkpoints store these names.
_JOBS_THAT_ONLY_LOOK = ("log_training", "save", "analyze")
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
    In a notebook, a second interrupt raises `KeyboardInterrupt` instead.

    Args:
        hooks: The hooks that `train_one_epoch` and `evaluate` are given. Make this before you add
            other jobs, so that a stop does not wait for them.
        time_limit: Also stop this long after the launch. It must be a time, such as "90s" or "2h".
    """

    def __init__(self, hooks: Hooks, *, time_limit: Interval | None = None) -> None:
        self._limit = None if time_limit is None else to_seconds(time_limit, "time limit")
        self._poll = Poll()
        self._signals = StopSignals()
        self._hooks = hooks
        # If this is set, it is called to save before a stop, and one more step follows if it can.
        self.save_first: Callable[[Interrupted], None] | None = None
        self._has_stepped = False
        self._has_peers = world_size() > 1
        self._closing = ExitStack()
        self.has_stopped = threading.Event()
        if self._limit:
            hooks.on("step:after")(self._mark_stepped)
        hooks.on("eval:between_batches")(self._stop_at_once_if_asked)
        add_job(hooks, self.stop_if_asked, self._may_be_asked)

    def __enter__(self) -> Self:
        self._has_peers = world_size() > 1  # They may have joined since.
        if threading.current_thread() is threading.main_thread():
            self.has_stopped = threading.Event()
            if not is_interactive():
                self._start_watching()
            self._closing.enter_context(tolerating_closed_terminal())
            self._signals.install()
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
                numbers = self._signals.previous.keys() & set(signals.recv(4096))
                if signal.SIGINT in numbers & received and not self._signals.first:
                    # This is a second Ctrl-C, and the handler has not even seen the first.
                    os._exit(130)
                received |= numbers
            if received or self._is_late():
                waited += _TICK
            if waited == _SHOW_AFTER:
                with suppress(OSError):  # Past Python's streams, whose locks may be held.
                    os.write(2, b"Process %d will save and stop once it is past this:\n" % rank())
                    faulthandler.dump_traceback(2)

    def __exit__(self, *_: object) -> None:
        self._signals.uninstall()
        self._closing.close()

    def _may_be_asked(self, _: object) -> bool:
        """Return whether `stop_if_asked` has to run after this step.

        A single process without a time limit can leave it out until a signal has come.
        """
        return bool(self._signals.first or self._has_peers or self._limit)

    def _mark_stepped(self) -> None:
        self._has_stepped = True

    def _is_late(self) -> bool:
        """Return whether the time limit is up. It waits for a step, so each launch gets further."""
        return self._has_stepped and time.monotonic() - launcher.STARTED >= (self._limit or inf)

    def stop_if_asked(self) -> None:
        """Raise `Interrupted` if a stop is due. It runs as a job, on all processes together."""
        try:
            self._stop_at_once_if_asked()
        except Interrupted as stop:
            if self.save_first is None or self._hooks.shared["progress"].done:
                raise
            self.save_first(stop)
            self._stop_after_one_more_step(stop)

    def _stop_at_once_if_asked(self) -> None:
        reason = self._signals.first or (_TIME_IS_UP if self._is_late() else 0)
        if self._has_peers:
            reason = self._poll(reason)
        if not reason:
            return
        self.has_stopped.set()
        if reason == _TIME_IS_UP:
            raise Interrupted("the time limit", _TRY_AGAIN_LATER)
        raise Interrupted(signal.Signals(reason).name, 128 + reason)

    def _stop_after_one_more_step(self, stop: Interrupted) -> None:
        """Let the loop make the step that a resume will repeat, unless a second signal comes.

        The jobs that are still due at this step are left to the resume. If one of them, such as a
        validation, could change the next update, that step would prove nothing and is not made.
        """

        def end() -> None:
            raise stop

        def end_at_second_signal() -> None:
            if self._signals.is_repeated:
                end()

        if any(gather(self._signals.is_repeated)):
            end()
        self._signals.after_signal = end_at_second_signal
        self._signals.catch_second_ctrl_c()
        self._hooks.on("step:after")(end)
        for name, job in self._hooks.jobs.items():
            function = (lambda: None) if name in _JOBS_THAT_ONLY_LOOK else end
            self._hooks.jobs[name] = job._replace(function=Injected(function, {}))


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
