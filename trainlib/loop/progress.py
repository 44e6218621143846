"""Where a run stands."""

import math
from fractions import Fraction
from typing import Any

from trainlib.intervals import Interval, parse_interval, to_steps
from trainlib.loop.meters import Meters

_COUNTERS = ("step", "epoch", "step_in_epoch", "steps_per_epoch", "total_steps")


class Progress:
    """The counters and running means of a run. Save it, and `train_one_epoch` resumes mid-epoch.

    Args:
        steps_per_epoch: The loader's `steps_per_epoch`, which a stream may lack.
        epochs: The run's length in epochs. It may be a fraction, and needs `steps_per_epoch`.
        max_steps: The run's length as steps (500) or epochs ("2ep"). It overrides `epochs`.

    Attributes:
        step: The global batches consumed so far, whether or not their update was skipped.
        epoch: The epochs completed so far.
        step_in_epoch: The steps made so far in the current epoch.
        total_steps: The step at which the run ends, or None if it has no planned end.
        stopped: Whether `stop` was called.
        meters: The `Meters` with the running means.
    """

    def __init__(
        self,
        steps_per_epoch: int | None = None,
        *,
        epochs: float | None = None,
        max_steps: Interval | None = None,
    ) -> None:
        self.step = 0
        self.epoch = 0
        self.step_in_epoch = 0
        self.stopped = False
        self.jobs_done: list[str] = []  # The jobs that have run at this step. See `Hooks.every`.
        self.steps_to_skip: set[int] = set()  # The loop removes each one as it skips it.
        self.batch_size: int | None = None  # The size of the batches that `step_in_epoch` counts.
        self.loader_seeds: list[int] = []  # For a loader that was given no seed: each process's.
        self.meters = Meters()
        self.plan(steps_per_epoch, epochs=epochs, max_steps=max_steps)

    def plan(
        self,
        steps_per_epoch: int | None,
        *,
        epochs: float | None = None,
        max_steps: Interval | None = None,
    ) -> None:
        """Set the run's length, for when it was not known at first.

        Args:
            steps_per_epoch: The loader's `steps_per_epoch`.
            epochs: The length in epochs.
            max_steps: The length as steps or epochs. It overrides `epochs`.
        """
        # Keep the length either in epochs or in steps: `max_steps="2ep"` means `epochs=2`.
        if max_steps is not None:
            amount, unit = parse_interval(max_steps)
            epochs = None
            if unit == "ep" and steps_per_epoch:
                epochs = float(amount)
                max_steps = None
        self.steps_per_epoch = steps_per_epoch
        self._epochs = epochs  # At most one of these two is set.
        self._max_steps = max_steps
        self._interval_cache: dict[Interval, tuple[int, int, bool]] = {}  # For `is_due`.
        self.total_steps: int | None = None
        if max_steps is not None:
            self.total_steps = math.ceil(to_steps(max_steps, None, steps_per_epoch))
        elif epochs is not None and steps_per_epoch is not None:
            # Through `str`, since 1.1 * 100 as floats is a little more than 110.
            planned_steps = math.ceil(Fraction(str(epochs)) * steps_per_epoch)
            # The steps made, plus those that remain if counted in epochs of the current length.
            self.total_steps = self.step + planned_steps - self._step_by_epochs

    @property
    def _step_by_epochs(self) -> int:
        """What `step` would be if all epochs had had the current length.

        The two differ only after a resume that has changed the length of an epoch.
        """
        return self.epoch * (self.steps_per_epoch or 0) + self.step_in_epoch

    @property
    def schedule_step(self) -> int:
        """Where the schedule stands: at `step`, unless a resume has changed an epoch's length."""
        # A run that is planned in epochs keeps its share of the schedule. One in steps, its step.
        return self._step_by_epochs if self._max_steps is None else self.step

    @property
    def epoch_number(self) -> int:
        """The epoch of the step just made, counted from 1, as the logs give it."""
        return self.epoch + (self.step_in_epoch > 0)

    @property
    def done(self) -> bool:
        """Whether the run has reached `total_steps` or was stopped."""
        return self.stopped or (self.total_steps is not None and self.step >= self.total_steps)

    def stop(self) -> None:
        """End the run after this step. Call it on all processes."""
        self.stopped = True

    def advance(self) -> None:
        """Count one step, as `train_one_epoch` does."""
        self.step += 1
        self.step_in_epoch += 1
        self.jobs_done = []

    def is_due(self, interval: Interval) -> bool:
        """Return whether the step just made completes an interval.

        Args:
            interval: Steps (500), epochs ("2ep") or a share of the run ("10%"), but not a time.
        """
        if self.steps_per_epoch is None:  # A stream: of its epochs, only the ends are known.
            amount, unit = parse_interval(interval)
            if unit == "ep" and amount.denominator == 1:
                return self.step_in_epoch == 0 and self.epoch % amount == 0
        # This runs at every step, and fractions are slow, so the length is kept as two integers.
        if interval not in self._interval_cache:
            length = to_steps(interval, self.total_steps, self.steps_per_epoch)
            _, unit = parse_interval(interval)
            self._interval_cache[interval] = length.numerator, length.denominator, unit == "ep"
        numerator, denominator, is_in_epochs = self._interval_cache[interval]
        step = self._step_by_epochs if is_in_epochs else self.step
        intervals_completed = step * denominator // numerator
        completed_a_step_ago = (step - 1) * denominator // numerator
        return step > 0 and intervals_completed > completed_a_step_ago

    def counters(self) -> dict[str, Any]:
        """Return `step`, `epoch`, `step_in_epoch`, `steps_per_epoch` and `total_steps` by name."""
        return {name: getattr(self, name) for name in _COUNTERS}

    def state_dict(self) -> dict[str, Any]:
        """Return the counters, the running means, and the jobs that have run at this step."""
        return {
            **self.counters(),
            "stopped": self.stopped,
            "jobs_done": list(self.jobs_done),
            "epochs": self._epochs,
            "batch_size": self.batch_size,
            "loader_seeds": self.loader_seeds,
            "meters": self.meters.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved position. The run's length stays as it was planned here.

        Args:
            state: What `state_dict` returned.
        """
        self.step = state["step"]
        self.epoch = state["epoch"]
        self.step_in_epoch = state["step_in_epoch"]
        self.stopped = state["stopped"]
        self.jobs_done = list(state["jobs_done"])
        self.loader_seeds = state.get("loader_seeds", [])
        self.meters.load_state_dict(state["meters"])

        # The length of an epoch may have changed since the save, as with another batch size.
        saved_length = state["steps_per_epoch"]
        length = self.steps_per_epoch or saved_length
        if saved_length:  # Keep the share of the epoch that is done.
            self.step_in_epoch = self.step_in_epoch * length // saved_length
        # The loop also rescales `step_in_epoch`, if `batch_size` differs from its loader's. None
        # keeps it from repeating what was done above.
        self.batch_size = state.get("batch_size") if length == saved_length else None
        self.plan(length, epochs=self._epochs, max_steps=self._max_steps)
        if length == saved_length and self._epochs and state.get("epochs") == self._epochs:
            # The plan is the same, so keep the saved end. The one just computed would differ if the
            # script has trained some epochs with a loader of another length.
            self.total_steps = state["total_steps"]
