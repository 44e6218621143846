"""The one way to hook into training."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from trainlib.arguments import parameters
from trainlib.errors import UserError, did_you_mean
from trainlib.intervals import Interval, parse_interval, to_seconds
from trainlib.processes import Poll
from trainlib.progress import Progress

F = TypeVar("F", bound=Callable[..., Any])

# What a hook can ask for by naming it as a parameter: these always, and its event's own.
SHARED = ("model", "optimizer", "accelerator", "progress", "info")
_RESULT = ("batch", "loss", "monitors", "outputs")
EVENTS = {
    "run:before": (),
    "run:after": (),
    "epoch:before": (),
    "epoch:after": ("metrics",),
    "step:before": ("batch",),
    "step:after": ("batch", "loss", "monitors", "data_seconds", "step_seconds"),
    "forward:before": ("batch",),
    "forward:after": _RESULT,
    "backward:before": _RESULT,
    "backward:after": _RESULT,
    "eval:before": (),
    "eval:after": ("metrics",),
    "eval_step:before": ("batch",),
    "eval_step:after": _RESULT,
}
_STAGES = "|".join(event.partition(":")[0] for event in EVENTS)
_LOOKS_LIKE_A_HOOK = re.compile(rf"on_(\w+_(before|after)|({_STAGES}|before|after)_\w+)")


class Hooks:
    """Functions to call at events (`on`), and between steps at intervals (`every`).

    They run on every process, in the order in which they were added.
    """

    def __init__(self, **shared: Any) -> None:
        self.shared: dict[str, Any] = dict.fromkeys(SHARED) | shared
        self._hooks: dict[str, list[Callable[..., None]]] = {event: [] for event in EVENTS}
        self._jobs: dict[str, tuple[Callable[..., None], Callable[[Progress], bool], bool]] = {}

    def on(self, event: str) -> Callable[[F], F]:
        """A decorator that adds a hook: `@hooks.on("step:after")`."""
        hooks = self._hooks_of(event)

        def add(function: F) -> F:
            hooks.append(self._by_name(function, EVENTS[event]))
            return function

        return add

    def every(self, interval: Interval | None, *, at_start: bool = False) -> Callable[[F], F]:
        """A decorator that adds a job, to run at that interval and at the end of the run.

        Jobs follow all events of their step, "epoch:after" included. Progress notes which have
        run, so one that an interruption cut short is made up on resume, and none runs twice.
        """
        is_due = _periodic(interval)

        def add(function: F) -> F:
            name = getattr(function, "__name__", "job")
            while name in self._jobs:
                name += "+"
            self._jobs[name] = self._by_name(function, ()), is_due, at_start
            return function

        return add

    def register(self, *owners: object) -> None:
        """Add the functions or methods of these objects that are named like `on_step_before`."""
        known = {"on_" + event.replace(":", "_"): event for event in EVENTS}
        for owner in owners:
            for name in filter(_LOOKS_LIKE_A_HOOK.fullmatch, dir(owner)):
                if callable(function := getattr(owner, name)):
                    if name not in known:
                        raise UserError(f"{name} names no event. {did_you_mean(name, known)}")
                    self.on(known[name])(function)

    def fire(self, event: str, **values: Any) -> None:
        for hook in self._hooks[event] if event in self._hooks else self._hooks_of(event):
            hook(values)

    def has(self, event: str) -> bool:
        return bool(self._hooks_of(event))

    def run_jobs(self, progress: Progress) -> None:
        """Run the jobs that are due at this step and have not run yet."""
        is_over = progress.done
        for name, (job, is_due, at_start) in self._jobs.items():
            if name not in progress.jobs_done and (
                (is_due(progress) or is_over) if progress.step else at_start
            ):
                progress.jobs_done.append(name)  # First, so that a job that saves is in its save.
                try:
                    job({})
                except BaseException:
                    progress.jobs_done.remove(name)
                    raise
                is_over = progress.done

    def _hooks_of(self, event: str) -> list[Callable[..., None]]:
        if event not in self._hooks:
            raise UserError(f"Unknown event '{event}'. {did_you_mean(event, EVENTS)}")
        return self._hooks[event]

    def _by_name(self, function: Callable[..., Any], own: Sequence[str]) -> Callable[..., None]:
        offered = [*own, *self.shared]
        named, takes_any = parameters(function)
        for name, parameter in named.items():
            if name not in offered and parameter.default is parameter.empty:
                title = getattr(function, "__name__", function)
                raise UserError(f"{title} cannot be given '{name}'. {did_you_mean(name, offered)}")
        wanted = [name for name in offered if takes_any or name in named]
        own, shared = [n for n in wanted if n in own], [n for n in wanted if n not in own]

        def call(values: dict[str, Any]) -> None:
            arguments = {}
            for name in own:
                arguments[name] = values.get(name)
            for name in shared:
                arguments[name] = self.shared[name]
            function(**arguments)

        return call


def _periodic(interval: Interval | None) -> Callable[[Progress], bool]:
    if interval is None:
        return lambda progress: False
    if not parse_interval(interval)[0]:
        raise UserError("An interval must be more than 0.")
    if (seconds := to_seconds(interval)) is None:
        return lambda progress: progress.is_due(interval)
    poll, last = Poll(), time.monotonic()

    def by_the_clock(_: Progress) -> bool:
        nonlocal last
        if due := bool(poll(time.monotonic() - last >= seconds)):
            last = time.monotonic()
        return due

    return by_the_clock
