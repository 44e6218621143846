"""A loader that saves and resumes the custom loop that iterates over it.

It saves when the loop asks for its next batch, so the whole body of the loop has run. What follows
an epoch's last batch, such as a validation, has run only once the next epoch begins.

A signal cannot wait for that: the validation may be long, the signal may have killed its workers,
and there may be no next epoch. So the last state before an epoch's end is copied to memory, as a
"reserve", which is written only if a signal comes.
"""

import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import length_hint
from pathlib import Path
from signal import Signals
from typing import Any, NoReturn

import torch
from accelerate import Accelerator
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainlib.checkpoint import store
from trainlib.checkpoint.checkpointer import Checkpointer
from trainlib.checkpoint.lock import lock_folder
from trainlib.checkpoint.loop_state import LoopState
from trainlib.checkpoint.resume_check import RECORD_FILE, ResumeCheck
from trainlib.checkpoint.writer import Writer
from trainlib.data.resumable import ResumableLoader
from trainlib.distributed.collectives import Poll, gather, on_main
from trainlib.distributed.processes import is_main
from trainlib.distributed.signals import StopSignals
from trainlib.errors import UserError, name_some
from trainlib.intervals import Interval, parse_interval, to_steps
from trainlib.seeding import get_generators, keeping_generators, set_generators

log = logging.getLogger("trainlib")

_CONTINUE_ANYWAY = "To continue from this checkpoint anyway, pass exact=False to resumable once."
_ADVICE = (
    "Add to resumable's `state` all that the loop carries from batch to batch: a scheduler, say, "
    "or a dict that holds a counter or a recurrent state. Count the batches with "
    f"`enumerate(loader, loader.position)`, and seed the script. {_CONTINUE_ANYWAY}"
)
_RESERVE_SHARE = 0.02  # Of the training's time, which reserves may take beyond their first 0.1 s.


class SavingLoader:
    """What `resumable` returns when it is given a folder. It has the attributes of `loader`.

    Its messages are warnings, since a plain script shows no others.
    """

    def __init__(
        self,
        loader: ResumableLoader,
        accelerator: Accelerator,
        folder: Path,
        state: Mapping[str, Any],
        *,
        every: Interval,
        keep: int | None,
        exact: bool,
    ) -> None:
        amount, unit = parse_interval(every)
        if not amount or (keep is not None and keep < 1):
            raise UserError("resumable's `every` and `keep` must be more than 0.")
        self._loader = loader
        self._folder = folder
        self._device = accelerator.device
        self._is_exact = exact
        self._length = length_hint(loader)  # 0 if it has none.
        self._every_seconds = float(amount) if unit == "s" else math.inf
        self._every_steps = math.inf if unit == "s" else to_steps(every, None, self._length or None)
        self._stepped: set[Optimizer] = set()  # Since the last batch.
        self._state = LoopState(state, loader, self._stepped, accelerator)
        check = ResumeCheck(
            folder / RECORD_FILE,
            self._state.objects,
            accelerator.device,
            advice=_ADVICE if exact else None,
            level=logging.WARNING,
        )
        self._writer = Writer()
        self._checkpointer = Checkpointer(
            folder, self._state.objects, accelerator, self._writer, check, keep=keep
        )

        for name in self._state.with_unsaved_scheduler():
            _say(f"'{name}' has a scheduler, which is not in `state`. A resume would restart it.")

        on_main(partial(lock_folder, folder))
        self._resumed_from = on_main(partial(store.find_checkpoint, folder))
        if self._resumed_from is None:
            check.start(None)
        else:
            changes = name_some(self._state.find_changes(self._resumed_from))
            if changes and exact:
                raise UserError(
                    f"The script has changed since {self._resumed_from} was saved: {changes}. "
                    f"To start over, use another folder. {_CONTINUE_ANYWAY}"
                )
            # The lines before the loop draw the same random numbers as in the first launch.
            with keeping_generators(accelerator.device):
                self._state.load(self._resumed_from, keep_edits=not exact)
            _say(f"Resuming after batch {loader.step}, from {self._resumed_from}.")
            check.start(loader.step, changes or None)

        self._signals = StopSignals()
        self._poll = Poll()
        self._pass: object = None  # Stands for the pass over the data that is under way.
        self._is_stopping = False  # Whether it has saved for a signal, and makes one more update.
        self._has_updated = False  # Whether an update has followed the last batch.
        self._has_optimizer = bool(self._state.optimizers)
        self._update_step = loader.step  # The `step` of the last update.
        self._batches_per_update = 1
        self._saved_step = loader.step
        self._saved_time = self._start_time = time.monotonic()
        self._reserve_seconds = 0.0
        self._before_pass: tuple[Any, Any, int, float] | None = None  # Until it has trained.

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def global_batches(self, *_: object, **__: object) -> NoReturn:
        raise UserError(
            "A loader with a folder saves only in a `for` loop of your own. For train_one_epoch or "
            "evaluate, give resumable no folder, and save from a function under hooks.every."
        )

    # A pass over the data

    def __iter__(self) -> Iterator[Any]:
        # Not a generator, so that in a `zip` it has loaded the other loaders before they begin.
        return self._iterate(self._begin_pass())

    def _iterate(self, batches: Any) -> Iterator[Any]:
        this_pass = self._pass = object()
        may_train = torch.is_grad_enabled()
        hook = register_optimizer_step_post_hook(lambda stepped, *_: self._stepped.add(stepped))
        try:
            if self._has_updated and may_train:
                self._save_if_due()
            for batch in batches:
                self._stepped.clear()
                yield batch
                if self._pass is not this_pass:
                    raise UserError("Two loops are going through one resumable loader.")
                self._after_batch()
            if may_train:
                self._confirm_pass()
            if number := max(gather(self._signals.first)):
                self._signals.first = number
                self._stop()
        finally:
            hook.remove()
            if self._pass is this_pass:
                if self._stepped and self._loader.position:  # Expect the next `break` there too.
                    self._length = self._loader.position
                batches.close()
                self._end_pass()

    def _begin_pass(self) -> Any:
        """Return the loader's iterator, with all state as it must be for the first batch."""
        self._end_pass()  # An earlier iterator may still be alive.
        generators = None
        if self._resumed_from:
            # The lines before the loop have run again, and may have reset a value or stepped a
            # scheduler. Without `exact`, they may also have set a new learning rate on purpose.
            generators = get_generators(self._device)
            self._state.load(self._resumed_from, keep_edits=not self._is_exact)
        if not self._signals.previous:
            self._signals = StopSignals()
            on_signal = weakref.WeakMethod(self._on_signal)  # A handler outlives the training.
            self._signals.after_signal = partial(_handle, self._signals, on_signal, os.getpid())
            self._signals.install()
        batches = iter(self._loader)
        self._loader.set_epoch(self._loader.epoch)  # After a `break`, it has moved on to this one.
        position = self._loader.state_dict()
        self._before_pass = position, generators, self._saved_step, self._saved_time
        return batches

    def _after_batch(self) -> None:
        """Check or record the update, and save. A loop with no optimizer updates at each batch."""
        self._has_optimizer |= bool(self._stepped)  # The script need not have declared it.
        if self._has_optimizer and not self._stepped:
            if torch.is_grad_enabled():  # Otherwise this pass is an evaluation.
                self._has_updated = False
            return
        self._confirm_pass()
        self._has_updated = True
        self._checkpointer.after_update()
        if self._is_stopping:
            self._stop()
        self._batches_per_update = self._loader.step - self._update_step
        self._update_step = self._loader.step
        if not self._loader.end_of_dataloader:  # A resume from there would enter an empty loop.
            self._save_if_due()

    def _end_pass(self) -> None:
        """Clean up after the last batch, a `break` or an exception."""
        self._pass = None
        if self._stepped:
            self._confirm_pass()
        if self._before_pass:  # It has not trained, so like a peek it uses up no epoch.
            position, generators, self._saved_step, self._saved_time = self._before_pass
            self._loader.load_state_dict(position)
            if generators:
                set_generators(generators, self._device)
            self._before_pass = None
        if self._signals.first:
            self._checkpointer.write_reserve()

    def _confirm_pass(self) -> None:
        self._before_pass = self._resumed_from = None

    # Saving and stopping

    def _save_if_due(self) -> None:
        """Save if a signal has come or `every` has passed, or else perhaps keep a reserve."""
        loader = self._loader
        batches_left = self._length - loader.position
        is_late = time.monotonic() - self._saved_time >= self._every_seconds
        # The processes agree on one number: 1 if it is late, or twice that of a signal.
        news = self._poll(self._signals.first * 2 or is_late)
        if news > 1:
            self._signals.first = news // 2
            self._save()
            self._checkpointer.wait()
            self._is_stopping = True
            self._signals.catch_second_ctrl_c()
            if any(gather(self._signals.is_repeated)):
                self._stop()
        elif news or loader.step // self._every_steps > self._saved_step // self._every_steps:
            self._save()
        elif batches_left <= self._batches_per_update and on_main(self._has_time):
            began = time.monotonic()
            self._save(in_reserve=True)
            self._reserve_seconds += time.monotonic() - began

    def _has_time(self) -> bool:
        """Return whether a reserve would hold up the training by next to nothing."""
        allowed = 0.1 + _RESERVE_SHARE * (time.monotonic() - self._start_time)
        return self._reserve_seconds < allowed and not self._writer.is_busy()

    def _save(self, *, in_reserve: bool = False) -> None:
        step = self._loader.step
        extra = {"trainlib": {"as_built": self._state.as_built}}
        self._checkpointer.save(step, extra, best_id=str(step), in_reserve=in_reserve)
        if not in_reserve:
            self._saved_step = step
            self._saved_time = time.monotonic()

    def _on_signal(self) -> None:
        """Stop inside the handler, unless the loop is about to get to a save."""
        if self._pass is None or (self._is_stopping and self._signals.is_repeated):
            self._stop(in_handler=True)

    def _stop(self, *, in_handler: bool = False) -> None:
        """Finish writing, and let the signal do what it would have done without this loader."""
        number = self._signals.first
        self._signals.after_signal = lambda: None  # A further one must not interrupt the writing.
        self._is_stopping = False
        self._checkpointer.write_reserve()
        steps = store.by_step(self._folder)
        saved = (
            f"Batch {max(steps)} is saved in {self._folder}" if steps else "Nothing is saved yet"
        )
        _say(f"Stopped by {Signals(number).name}. {saved}. To continue, run the script again.")
        self._signals.pass_on(in_handler=in_handler)
        if self._pass is not None:  # A handler of the script's own must not keep the loop going.
            raise SystemExit(128 + number)


def _handle(signals: StopSignals, method: Callable[[], Any], pid: int) -> None:
    """Give a signal to the loader, unless that is gone, or this process is a fork of its own."""
    on_signal = method()
    if on_signal and os.getpid() == pid:
        on_signal()
    else:
        signals.pass_on(in_handler=True)


def _say(message: str) -> None:
    if is_main():
        log.warning(message)
