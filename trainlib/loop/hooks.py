"""The one way to hook into training."""

import logging
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import methodcaller
from typing import Any, NoReturn, TypeVar

from trainlib.arguments import parameters
from trainlib.distributed.collectives import Poll
from trainlib.errors import UserError, did_you_mean
from trainlib.intervals import Interval, parse_interval, to_seconds
from trainlib.loop.meters import as_figures
from trainlib.loop.progress import Progress

log = logging.getLogger("trainlib")

F = TypeVar("F", bound=Callable[..., Any])
HookWrapper = Callable[[str, Callable[..., Any]], Callable[..., Any]]  # (event, hook) -> hook

# What a hook can ask for by naming it as a parameter: these always, and its event's own.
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
    "eval:between_batches": (),  # All processes get here together, whatever their samples.
    "job:after": (),  # Not after a job that was cut short.
}
_STAGES = "|".join(event.partition(":")[0] for event in EVENTS)
_LOOKS_LIKE_A_HOOK = re.compile(rf"on_(\w+_(before|after)|({_STAGES}|before|after)_\w+)")


class Injected:
    """A function that is given, by keyword, those values on offer that it names as parameters.

    On offer are `shared`, as it is at each call, and `own`, whose values `call` takes.
    `supplied` are parameters that are seen to otherwise. With `fill_kwargs`, a function that takes
    `**kwargs` gets all that is on offer.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        shared: Mapping[str, Any],
        own: Sequence[str] = (),
        *,
        supplied: Collection[str] = (),
        fill_kwargs: bool = True,
    ) -> None:
        offered = [*own, *shared]
        named, takes_any = parameters(function)
        for name, parameter in named.items():
            if name not in (*offered, *supplied) and parameter.default is parameter.empty:
                title = getattr(function, "__name__", function)
                raise UserError(f"{title} cannot be given '{name}'. {did_you_mean(name, offered)}")
        wanted = [name for name in offered if name in named or (takes_any and fill_kwargs)]
        self.function, self._shared = function, shared
        self._own_names = [name for name in wanted if name in own]
        self._shared_names = [name for name in wanted if name not in own]
        self.wants_any = bool(wanted)
        self.wants_results = not {"loss", "monitors", "outputs"}.isdisjoint(wanted)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.call({}, *arguments, **keywords)

    def call(self, own: Mapping[str, Any], /, *arguments: Any, **keywords: Any) -> Any:
        for name in self._own_names:
            keywords[name] = own.get(name)
        for name in self._shared_names:
            keywords[name] = self._shared[name]
        return self.function(*arguments, **keywords)


def show_figures(figures: Mapping[str, Any] | None = None, /, **more: Any) -> None:
    """What `log` does where there is no run to log to."""
    values = as_figures({**(figures or {}), **more}, "log")
    log.info("  ".join(f"{name} {value:.4g}" for name, value in values.items()))


class _ByEvent(dict[str, list[Injected]]):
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
        self.shared: dict[str, Any] = dict.fromkeys(SHARED) | {"log": show_figures} | shared
        self.wants_step_outputs = False  # They are gathered only for a hook that names them.
        self.running_job: str | None = None
        self._has_hooks_of_progress = False
        self.wrappers: list[HookWrapper] = []
        self.by_event = _ByEvent({event: [] for event in EVENTS | INTERNAL_EVENTS})
        self.jobs: dict[str, tuple[Injected, Callable[[Progress], bool] | None, bool]] = {}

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
            if event == "step:after" and "outputs" in parameters(function)[0]:
                self.wants_step_outputs = True
            return function

        return add

    def every(self, interval: Interval | None, *, at_start: bool = False) -> Callable[[F], F]:
        """Return a decorator that adds a job, to run at an interval and at the end of the run.

        Jobs follow all events of their step, "epoch:after" included, so they are the place to save.
        `Progress` notes which have run, so one that an interruption cut short is made up on resume,
        and none runs twice.

        Args:
            interval: Steps (500), "2ep", "10%" or a time ("15min"). None means only at the end.
            at_start: Also run the job before the first step.
        """
        is_due = None if interval is None else _periodic(interval)
        return lambda function: add_job(self, function, is_due, at_start=at_start)

    def register(self, *owners: object) -> None:
        """Add as hooks all functions or methods that are named like `on_step_before`.

        Args:
            *owners: The modules or objects to search.
        """
        known = {"on_" + event.replace(":", "_"): event for event in EVENTS}
        for owner in owners:
            for name in filter(_LOOKS_LIKE_A_HOOK.fullmatch, dir(owner)):
                if callable(function := getattr(owner, name)):
                    if name not in known:
                        raise UserError(f"{name} names no event. {did_you_mean(name, known)}")
                    self.on(known[name])(function)

    def fire(self, event: str, **values: Any) -> None:
        """Call the hooks of an event. The script itself fires "run:before" and "run:after".

        Args:
            event: The event's name.
            **values: The event's own values. A hook gets None for one that is left out.
        """
        # A subclass of Progress may bring hooks of its own. They come after those added by now.
        if not self._has_hooks_of_progress and hasattr(self.shared["progress"], "add_hooks"):
            self._has_hooks_of_progress = self.shared["progress"].add_hooks(self)
        for hook in self.by_event[event]:
            if not (hook.wants_results and values.get("is_left_out")):  # By train.skip_steps.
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
            progress: It says which step this is, and notes the jobs that have run.
        """
        is_over = progress.done
        for name, (job, is_due, at_start) in self.jobs.items():
            if name in progress.jobs_done:
                continue
            if progress.step:
                should_run = (is_due is not None and is_due(progress)) or is_over
            else:
                should_run = at_start
            if should_run:
                self._run_job(name, job, progress)
                is_over = progress.done

    def _run_job(self, name: str, job: Injected, progress: Progress) -> None:
        progress.jobs_done.append(name)  # First, so that a job that saves is in its save.
        self.running_job = name
        try:
            job.call({})
        except BaseException:
            progress.jobs_done.remove(name)
            raise
        finally:
            self.running_job = None
        self.fire("job:after")


def add_job(
    hooks: Hooks, function: F, is_due: Callable[[Progress], bool] | None, *, at_start: bool = False
) -> F:
    """Add a job that runs whenever `is_due(progress)` is true, and at the end of the run."""
    name = getattr(function, "__name__", "job")
    while name in hooks.jobs:
        name += "+"
    hooks.jobs[name] = Injected(function, hooks.shared), is_due, at_start
    return function


def wrap_hooks(hooks: Hooks, wrapper: HookWrapper) -> None:
    """Replace each hook, and each that is added later, with `wrapper(event, hook)`."""
    hooks.wrappers.append(wrapper)
    for event, added in hooks.by_event.items():
        for hook in added:
            hook.function = wrapper(event, hook.function)


def _periodic(interval: Interval) -> Callable[[Progress], bool]:
    if not parse_interval(interval)[0]:
        raise UserError("An interval must be more than 0.")
    if (seconds := to_seconds(interval)) is None:
        return methodcaller("is_due", interval)
    poll, last = Poll(), time.monotonic()

    def by_the_clock(_: Progress) -> bool:
        nonlocal last
        if due := bool(poll(time.monotonic() - last >= seconds)):
            last = time.monotonic()
        return due

    return by_the_clock
