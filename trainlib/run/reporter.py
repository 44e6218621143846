"""Send a run's metrics to the console and the logs."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Any

from trainlib.config.schema import Log
from trainlib.data.loader import Loader
from trainlib.errors import UserError
from trainlib.loop.hooks import Hooks, log_to_console
from trainlib.loop.meters import NO_LABELS_ADVICE, as_metrics
from trainlib.loop.timers import Timers, profile_steps
from trainlib.report.console import show_table
from trainlib.report.display import Display, show_header
from trainlib.run.run import Run

log = logging.getLogger("trainlib")

_TAKEN_PREFIXES = ("train", "train_epoch", "val", "time", "memory", "lr")


class Reporter:
    """Shows a run's header and its progress bar, and logs the training metrics and timings.

    It only reports: without it, a run trains and resumes to the same weights.

    Args:
        run: The run to log to, after its `resume`.
        hooks: Hooks that were made with `model`, `optimizer`, `accelerator` and `progress`.
        loader: The training loader.
        settings: The section `cfg.log`.
    """

    def __init__(self, run: Run, hooks: Hooks, loader: Loader, settings: Log) -> None:
        model = hooks.shared["model"]
        accelerator = hooks.shared["accelerator"]
        self._run = run
        self._hooks = hooks
        self._progress = hooks.shared["progress"]
        show_header(
            accelerator,
            model,
            hooks.shared["optimizer"],
            loader.sampler,
            self._progress.total_steps,
        )
        if getattr(loader, "read_weights", None):
            show_table([("sampling", "by the dataset's sample_weights, with replacement")])
        best = run.best
        if best.metric != "loss":
            end = "highest" if best.goal == "max" else "lowest"
            show_table([("keeps", f"the {end} val/{best.metric} (eval.goal: {best.goal})")])
        self._timers = Timers(hooks, model, accelerator, phases=settings.timing)
        self._display = Display(hooks, self._progress)
        self._every = settings.every
        self._eval_began = 0.0
        # The rows that hooks log during a validation wait here, or else a stop in the middle of it
        # would have them logged twice. With None, rows are logged at once.
        self._held: list[dict[str, float]] | None = None
        if hooks.shared["log"] is log_to_console:
            hooks.shared["log"] = self._log_for_hook
        if settings.profile and accelerator.is_main_process:
            profile_steps(hooks, run.folder / "profile.json")
        hooks.on("job:after")(self._log_held)
        hooks.on("eval:ready")(self._before_validation)
        hooks.on("epoch:after")(self._after_epoch)
        hooks.every(settings.every)(self.log_training)
        run.closing.callback(self._display.close)

    def log_training(self, *, quietly: bool = False) -> None:
        """Log a row for the steps since the last row. It runs as a job, at `log.every`.

        Args:
            quietly: Log the row without printing a line for it.
        """
        row = self._progress.meters.read_recent()
        if row:
            row |= self._timers.read()
            self._run.log(row)
            self._display.training(row, quietly=quietly)

    def _after_epoch(self, metrics: Mapping[str, float]) -> None:
        """Log the steps since the last row, and then the means of the whole epoch."""
        self.log_training(quietly=not (self._every and self._progress.is_due(self._every)))
        self._run.log(metrics, prefix="train_epoch/")

    def _before_validation(self) -> None:
        """Log the steps since the last row, start the clock, and hold back what hooks log."""
        self.log_training(quietly=True)
        if self._held is None:  # Otherwise this is a further split of the same validation.
            self._eval_began = time.perf_counter()
            # Only a job is repeated after a stop, so only a job's rows are held back.
            self._held = [] if self._hooks.running_job else None

    def _log_held(self) -> None:
        """Log the rows that hooks have logged during a validation, and hold back no more."""
        for row in self._held or ():
            self._run.log(row)
        self._held = None

    def _log_for_hook(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Log a row for a hook. This is the `log` that hooks can ask for."""
        row = as_metrics({**(values or {}), **more}, "log")
        if taken := {"step", "epoch"} & row.keys():
            raise UserError(f"Each row has its '{taken.pop()}' already. Log under another name.")
        if self._held is None:
            self._run.log(row)
        else:
            self._held.append(row)

    def log_validation(
        self,
        metrics: Mapping[str, float],
        *,
        is_best: bool,
        others: Mapping[str, Mapping[str, float]] | None = None,
    ) -> None:
        """Log and show the metrics of a validation.

        Args:
            metrics: What `evaluate` returned. They are logged as `val/...`.
            is_best: Whether to mark them as the best so far.
            others: The metrics of further splits, by the split's name.
        """
        self._log_held()
        by_split = {"val": metrics}
        for split, scores in (others or {}).items():
            prefix = f"{split}_eval" if split in _TAKEN_PREFIXES else split
            by_split[prefix] = scores
        named = {f"{split}/{k}": v for split, each in by_split.items() for k, v in each.items()}
        self._run.log({**named, "time/eval": time.perf_counter() - self._eval_began})
        self._display.validation(self._progress.epoch_number, named, is_best)
        metric = self._run.best.metric
        if math.isnan(metrics.get(metric, 0)):
            log.warning(
                f"val/{metric} (eval.metric) is NaN, so these weights cannot be kept as the best. "
                f"{NO_LABELS_ADVICE}"
            )
