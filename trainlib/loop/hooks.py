"""The one way to hook into training: hooks run at events, and jobs at intervals between steps."""

import logging
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from operator import methodcaller
from typing import Any, NamedTuple, NoReturn, TypeVar

from trainlib.arguments import parameters
from trainlib.distributed.collectives import Poll
from trainlib.errors import UserError, did_you_mean
from trainlib.intervals import Interval, parse_interval
from trainlib.loop.meters import as_metrics
from trainlib.loop.progress import Progress

log = logging.getLogger("trainlib")

F = TypeVar("F", bound=Callable[..., Any])
HookWrapper = Callable[[str, Callable[..., Any]], Callable[..., Any]]  # (event, hook) -> hook

# What a hook can ask for by naming it as a parameter: these always, and its event's values.
SHARED = ("model", "optimizer", "accelerator", "progress", "info", "log")
_RESULT = ("batch", "loss", "monitors", "outputs")
EVENTS = {
    "run:before": (),
    "run:after": (),
    "epoch:before": (),
    "epoch:after": ("metrics",),
    "step:before": ("batch",),
    "step:after": ("batch", "loss", "monitors", "outputs", "data_seconds", "step_seconds"),
    "forward:before": ("batch",),
    "forward:after": _RESULT,
    "backward:before": _RESULT,
    "backward:after": _RESULT,
    "eval:before": ("split",),
    "eval:after": ("metrics", "split"),
    "eval_step:before": ("batch", "split"),
    "eval_step:after": (*_RESULT, "split"),
}
# These are for the library's own hooks, and are not in the manual.
INTERNAL_EVENTS = {
    "eval:ready": (),  # After all "eval:before" hooks, with the weights that are to be scored.
    "eval:between_batches": (),  # All processes get here together, even those without samples.
    "job:after": (),  # After each job that returns without an error.
}
_STAGES = "|".join(event.partition(":")[0] for event in EVENTS)
# It also matches near misses, such as `on_epoch_end`, so that they are errors and not ignored.
LOOKS_LIKE_A_HOOK = re.compile(rf"on_(\w+_(before|after)|({_STAGES}|before|after)_\w+)")


class Injected:
    """A function that is passed, by keyword, whichever available values it names as parameters.

    Args:
        function: The function to call. A required parameter that cannot be filled is an error.
        shared: Values that are always available. They are looked up again at each call.
        event_names: The names of further values, which each `call` brings.
        supplied: The parameters that the caller fills by itself.
        fill_kwargs: Whether a function that takes `**kwargs` gets all available values.

    Attributes:
        wants_any: Whether the function takes any of the available values.
        wants_results: Whether it takes the loss, the monitors or the outputs.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        shared: Mapping[str, Any],
        event_names: Sequence[str] = (),
        *,
        supplied: Collection[str] = (),
        fill_kwargs: bool = True,
    ) -> None:
        available = [*event_names, *shared]
        named, takes_kwargs = parameters(function)
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in (*available, *supplied):
                title = getattr(function, "__name__", function)
                hint = did_you_mean(name, available)
                raise UserError(f"{title} cannot be given '{name}'. {hint}")
        wanted = [name for name in available if name in named or (takes_kwargs and fill_kwargs)]
        self.function = function
        self._shared = shared
        self._event_names = [name for name in wanted if name in event_names]
        self._shared_names = [name for name in wanted if name not in event_names]
        self.wants_any = bool(wanted)
        self.wants_results = any(name in wanted for name in ("loss", "monitors", "outputs"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call({}, *args, **kwargs)

    def call(self, event_values: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the function with these arguments, and the event's and shared values it names."""
        for name in self._event_names:
            kwargs[name] = event_values.get(name)
        for name in self._shared_names:
            kwargs[name] = self._shared[name]
        return self.function(*args, **kwargs)


def log_to_console(metrics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
    """Write metrics to Python's logger. Hooks get this as `log`, unless it is replaced."""
    values = as_metrics({**(metrics or {}), **more}, "log")
    log.info("  ".join(f"{name} {value:.4g}" for name, value in values.items()))


class _Job(NamedTuple):
    function: Injected
    is_due: Callable[[Progress], bool] | None  # None if it runs only at the end of the run.
    at_start: bool


class _HooksByEvent(dict[str, list[Injected]]):
    """Each event's hooks. Looking up an unknown event is a `UserError`."""

    def __missing__(self, event: str) -> NoReturn:
        raise UserError(f"Unknown event '{event}'. {did_you_mean(event, EVENTS)}")


class Hooks:
    """Functions to call at events (hooks), and between steps at intervals (jobs).

    They run on every process, in the order in which they were added. Each is given the values that
    it names as parameters: `model`, `optimizer`, `accelerator`, `progress`, `info`, `log`, and
    those of its event. The events are listed in docs/recipes.md.

    Args:
        **shared: Values that any hook or job can ask for. `train_one_epoch` sets the first four of
            those above by itself.
    """

    def __init__(self, **shared: Any) -> None:
        self.shared: dict[str, Any] = dict.fromkeys(SHARED) | {"log": log_to_console} | shared
        self.wants_step_outputs = False  # Whether a "step:after" hook names `outputs`.
        self.running_job: str | None = None  # The name of the job that is running now.
        self._progress_added_hooks = False
        self.wrappers: list[HookWrapper] = []  # See `wrap_hooks`.
        self.by_event = _HooksByEvent({event: [] for event in EVENTS | INTERNAL_EVENTS})
        self.jobs: dict[str, _Job] = {}

    def on(self, event: str) -> Callable[[F], F]:
        """Return a decorator that adds a hook, as in `@hooks.on("step:after")`.

        Args:
            event: The event at which to call it.
        """
        hooks = self.by_event[event]

        def add(function: F) -> F:
            hook = Injected(function, self.shared, EVENTS.get(event, ()))
            for wrapper in self.wrappers:
                hook.function = wrapper(event, hook.function)
            hooks.append(hook)
            # Gathering the outputs takes time, so `**kwargs` alone does not ask for them.
            named, _ = parameters(function)
            if event == "step:after" and "outputs" in named:
                self.wants_step_outputs = True
            return function

        return add

    def every(self, interval: Interval | None, *, at_start: bool = False) -> Callable[[F], F]:
        """Return a decorator that adds a job, to run at an interval and at the end of the run.

        Jobs follow all events of their step, "epoch:after" included, so they are the place to save.
        `Progress` records which have run, so one that an interruption cut short runs again on
        resume, and none that has finished does.

        Args:
            interval: Steps (500), "2ep", "10%" or a time ("15min"). None means only at the end.
            at_start: Also run the job before the first step.
        """
        is_due = None if interval is None else _build_is_due(interval)
        return lambda function: add_job(self, function, is_due, at_start=at_start)

    def register(self, *owners: object) -> None:
        """Add as hooks all functions or methods that are named like `on_step_before`.

        Args:
            *owners: The modules or objects to search.
        """
        for _, event, function in find_hooks(*owners):
            self.on(event)(function)

    def fire(self, event: str, **values: Any) -> None:
        """Call the hooks of an event. The script itself fires "run:before" and "run:after".

        Args:
            event: The event's name.
            **values: The event's own values. A hook gets None for one that is left out.
        """
        # A recipe's `RunProgress` brings the hooks of its `Run`. `add_hooks` returns False while no
        # run is open. Adding them only at an event puts them after the caller's own hooks.
        if not self._progress_added_hooks and hasattr(self.shared["progress"], "add_hooks"):
            self._progress_added_hooks = self.shared["progress"].add_hooks(self)
        for hook in self.by_event[event]:
            # A step in `steps_to_skip` has no results, so hooks that need them do not run.
            if not (hook.wants_results and values.get("is_left_out")):
                hook.call(values)

    def has(self, event: str) -> bool:
        """Return whether an event has any hooks.

        Args:
            event: The event's name.
        """
        return bool(self.by_event[event])

    def run_jobs(self, progress: Progress) -> None:
        """Run the jobs that are due at this step and have not run yet, as `train_one_epoch` does.

        Args:
            progress: It says which step this is, and records the jobs that have run.
        """
        is_done = progress.done  # At the end of the run, every job is due.
        for name, (function, is_due, at_start) in self.jobs.items():
            if name in progress.jobs_done:
                continue
            if progress.step == 0:
                should_run = at_start
            else:
                should_run = (is_due is not None and is_due(progress)) or is_done
            if should_run:
                self._run_job(name, function, progress)
                is_done = progress.done  # The job may have stopped the run.

    def _run_job(self, name: str, job: Injected, progress: Progress) -> None:
        """Run a job, and record it in `progress` unless it raises."""
        # Recorded first, so that a checkpoint which this job saves lists the job as done.
        progress.jobs_done.append(name)
        self.running_job = name
        try:
            job.call({})
        except BaseException:
            progress.jobs_done.remove(name)
            raise
        finally:
            self.running_job = None
        self.fire("job:after")


def find_hooks(*owners: object) -> Iterator[tuple[str, str, Callable[..., Any]]]:
    """Yield the name, the event and the function of each hook of these modules or objects."""
    events = {"on_" + event.replace(":", "_"): event for event in EVENTS}
    for owner in owners:
        for name in filter(LOOKS_LIKE_A_HOOK.fullmatch, dir(owner)):
            function = getattr(owner, name)
            if callable(function):
                if name not in events:
                    raise UserError(f"{name} names no event. {did_you_mean(name, events)}")
                yield name, events[name], function


def add_job(
    hooks: Hooks, function: F, is_due: Callable[[Progress], bool] | None, *, at_start: bool = False
) -> F:
    """Add a job that runs whenever `is_due(progress)` is true, and at the end of the run."""
    name = getattr(function, "__name__", "job")
    while name in hooks.jobs:  # Checkpoints list jobs by name, so each needs its own.
        name += "+"
    hooks.jobs[name] = _Job(Injected(function, hooks.shared), is_due, at_start)
    return function


def wrap_hooks(hooks: Hooks, wrapper: HookWrapper) -> None:
    """Replace each hook, and each that is added later, with `wrapper(event, hook)`.

    A run uses this to see what the user's hooks change, so that it can save those changes.
    """
    hooks.wrappers.append(wrapper)
    for event, added in hooks.by_event.items():
        for hook in added:
            hook.function = wrapper(event, hook.function)


def _build_is_due(interval: Interval) -> Callable[[Progress], bool]:
    """Build the function that tells, after each step, whether the interval has passed."""
    amount, unit = parse_interval(interval)
    if amount == 0:
        raise UserError("An interval must be more than 0.")
    if unit != "s":
        return methodcaller("is_due", interval)
    seconds = float(amount)
    poll = Poll()  # The processes' clocks differ, and they must all run the job at one step.
    last_run = time.monotonic()

    def is_due(_: Progress) -> bool:
        nonlocal last_run
        if poll(time.monotonic() - last_run >= seconds):
            last_run = time.monotonic()
            return True
        return False

    return is_due
