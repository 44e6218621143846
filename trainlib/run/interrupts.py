"""Signals and the time limit set a flag. The loop then stops, on all processes at one step."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, Self

from trainlib.distributed import launcher
from trainlib.distributed.collectives import Poll
from trainlib.distributed.launcher import OPTIONAL_SIGNALS, STOP_SIGNALS, world_size
from trainlib.errors import Interrupted
from trainlib.intervals import Interval, to_seconds
from trainlib.loop.hooks import Hooks
from trainlib.run.console import outlasting_the_terminal
from trainlib.run.watchdog import Watchdog

_TIME_IS_UP = 1000  # Not the number of any signal.
_TRY_AGAIN_LATER = 75  # The exit status EX_TEMPFAIL.


class Interrupts:
    """Inside its `with` block, a signal to stop raises `Interrupted` at the next safe moment.

    That is after a step, or after a batch of a validation. A process that hangs before it gets
    there shows its stack and ends, and a second Ctrl-C ends it at once. The signals are listed in
    docs/resume.md.

    Args:
        hooks: The hooks that `train_one_epoch` and `evaluate` are given. Make this before you add
            other jobs, so that a stop does not wait for them.
        time_limit: Also stop this long after the launch. It must be a time, such as "90s" or "2h".
    """

    def __init__(self, hooks: Hooks, *, time_limit: Interval | None = None) -> None:
        self._limit = None if time_limit is None else to_seconds(time_limit)
        self._poll, self._signal, self._has_stepped = Poll(), 0, False
        self._has_peers = world_size() > 1
        self._previous: dict[int, Any] = {}
        self._hooks, self._validation_batches = hooks, 0
        self._closing = ExitStack()
        if self._limit:
            hooks.on("step:after")(self._note_step)
        hooks.between_eval_batches = self._after_validation_batch
        hooks.every(1)(self.stop_if_asked)

    def __enter__(self) -> Self:
        self._has_peers = world_size() > 1  # They may have joined since.
        if not (self._has_peers or self._limit or self._signal):
            self._hooks.resting.add(self.stop_if_asked.__name__)
        if threading.current_thread() is threading.main_thread():
            numbers = [
                number
                for number in STOP_SIGNALS
                if number not in OPTIONAL_SIGNALS or signal.getsignal(number) == signal.SIG_DFL
            ]
            watchdog = Watchdog(
                self._count_turns(), self._noted, numbers, self._limit, self._timeout()
            )
            self._closing.callback(watchdog.close)
            self._closing.enter_context(outlasting_the_terminal())
            self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def _count_turns(self) -> Callable[[], tuple[int, int]]:
        shared = self._hooks.shared  # It may get its progress only from `train_one_epoch`.
        first = getattr(shared["progress"], "step", 0)
        return lambda: (getattr(shared["progress"], "step", 0) - first, self._validation_batches)

    def _noted(self) -> str:
        return signal.Signals(self._signal).name if self._signal else ""

    def _timeout(self) -> float:
        """That of `build_accelerator`, in seconds."""
        handler = getattr(self._hooks.shared["accelerator"], "init_handler", None)
        return float(handler.timeout.total_seconds()) if handler else 1800.0

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._closing.close()

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:  # Leave a second Ctrl-C to the system: it ends even a hang.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            # torchrun passes the second on as SIGTERM. The simple launcher adds one to the first.
            if "TORCHELASTIC_RUN_ID" in os.environ:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._signal = self._signal or number
        self._hooks.resting.discard(self.stop_if_asked.__name__)

    def _note_step(self) -> None:
        self._has_stepped = True

    def _after_validation_batch(self) -> None:
        self._validation_batches += 1
        self.stop_if_asked()

    def stop_if_asked(self) -> None:
        """Raise `Interrupted` if a stop is due. It runs as a job, on all processes together."""
        # Only after a step, so that however short the limit is, each launch gets further.
        limit = self._limit
        is_late = self._has_stepped and limit and time.monotonic() - launcher.STARTED >= limit
        news = self._signal or (_TIME_IS_UP if is_late else 0)
        if self._has_peers:
            news = self._poll(news)
        if news == _TIME_IS_UP:
            raise Interrupted("the time limit", _TRY_AGAIN_LATER)
        if news:
            raise Interrupted(signal.Signals(news).name, 128 + news)
