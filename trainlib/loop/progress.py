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
        self.jobs_done: list[str] = []  # At this step. See Hooks.every.
        self.steps_to_skip: set[int] = set()  # The loop takes each one out as it skips it.
        self.batch_size: int | None = None  # That in which `step_in_epoch` counts.
        self.loader_seeds: list[int] = []  # Each process's, for a `DataLoader`, which has none.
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
        if max_steps is not None and steps_per_epoch and parse_interval(max_steps)[1] == "ep":
            epochs, max_steps = float(parse_interval(max_steps)[0]), None
        self.steps_per_epoch, self._epochs, self._max_steps = steps_per_epoch, epochs, max_steps
        self.total_steps: int | None = None
        self._intervals: dict[Interval, tuple[int, int, bool]] = {}
        if max_steps is not None:
            self.total_steps = math.ceil(to_steps(max_steps, None, steps_per_epoch))
        elif epochs is not None and steps_per_epoch is not None:
            planned = math.ceil(Fraction(str(epochs)) * steps_per_epoch)
            self.total_steps = self.step + planned - self._position

    @property
    def _position(self) -> int:
        """Equal to `step`, unless a resume has changed the length of an epoch."""
        return self.epoch * (self.steps_per_epoch or 0) + self.step_in_epoch

    @property
    def schedule_step(self) -> int:
        """Where the schedule stands: at `step`, unless a resume has changed an epoch's length."""
        return self._position if self._max_steps is None else self.step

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
        if self.steps_per_epoch is None:  # A stream: only whole epochs can be told.
            epochs, unit = parse_interval(interval)
            if unit == "ep" and epochs.denominator == 1:
                return not self.step_in_epoch and not self.epoch % epochs
        if interval not in self._intervals:
            steps = to_steps(interval, self.total_steps, self.steps_per_epoch)
            in_epochs = parse_interval(interval)[1] == "ep"
            self._intervals[interval] = steps.numerator, steps.denominator, in_epochs
        numerator, denominator, in_epochs = self._intervals[interval]
        now = self._position if in_epochs else self.step
        return now > 0 and now * denominator // numerator > (now - 1) * denominator // numerator

    def counters(self) -> dict[str, Any]:
        """Return `step`, `epoch`, `step_in_epoch`, `steps_per_epoch` and `total_steps` by name."""
        return {name: getattr(self, name) for name in _COUNTERS}

    def state_dict(self) -> dict[str, Any]:
        """Return the counters, the running means, and the jobs that have run at this step."""
        state: dict[str, Any] = {"stopped": self.stopped, "jobs_done": list(self.jobs_done)}
        state["epochs"] = self._epochs if self._max_steps is None else None
        state |= {"batch_size": self.batch_size, "loader_seeds": self.loader_seeds}
        return {**self.counters(), **state, "meters": self.meters.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to a saved position. The run's length stays as it was planned here.

        Args:
            state: What `state_dict` returned.
        """
        self.step, self.epoch = state["step"], state["epoch"]
        self.step_in_epoch, before = state["step_in_epoch"], state["steps_per_epoch"]
        is_as_planned = before == (self.steps_per_epoch or before)
        self.batch_size = state.get("batch_size") if is_as_planned else None
        self.loader_seeds = state.get("loader_seeds", [])
        if before and self.steps_per_epoch:  # Another batch size keeps the share of the epoch.
            self.step_in_epoch = self.step_in_epoch * self.steps_per_epoch // before
        self.stopped, self.jobs_done = state["stopped"], list(state["jobs_done"])
        self.meters.load_state_dict(state["meters"])
        self.plan(self.steps_per_epoch or before, epochs=self._epochs, max_steps=self._max_steps)
        has_same_epochs = self._epochs and state.get("epochs") == self._epochs
        if is_as_planned and has_same_epochs and self._max_steps is None:
            self.total_steps = state["total_steps"]  # Also if the script has changed its loader.
