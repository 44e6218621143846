"""The watcher of a replay's training processes."""

import math
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from tqdm import tqdm

from trainlib.cli.replay.examination import Examination, Task
from trainlib.cli.replay.nonfinite import nonfinite_weights
from trainlib.cli.trial import Watcher
from trainlib.distributed.launcher import is_main
from trainlib.errors import Diverged, RunError, UserError


class Replay(Watcher):
    """Notes each step's loss, has one step examined, and ends the process at the task's end."""

    def __init__(self, task: Task) -> None:
        self._task, self._overflowed_at = task, math.inf
        self._figures: dict[int, dict[str, float]] = {}  # What each step has returned.
        self._examination: Examination | None = None

    def adjust(self, cfg: Any, recipe: Any, run: Any = None) -> None:
        super().adjust(cfg, recipe, run)
        cfg.resume, cfg.checkpoint.every = self._task.checkpoint or "never", self._task.save_at

    def start(self, model: Any, loader: Any) -> None:
        task, self._model, self._progress = self._task, model, self.recipe.progress
        if task.examine is not None:
            self._examination = Examination(task, self.recipe, model, loader, self.hooks)
        self._bar = tqdm(
            initial=self._progress.step,
            total=task.until,
            file=sys.stdout,
            leave=False,
            disable=None if is_main() and not task.pdb else True,
        )
        self.hooks.every(1)(self._end_if_there)
        if (task.examine or 0) > (self._progress.total_steps or math.inf):
            self._progress.step = self._progress.total_steps  # It need not train to find that out.
            self._end()

    def replace(self, loader: Any, step_fn: Callable[..., Any]) -> tuple[Any, Any]:
        def watched_step(*args: Any, **kwargs: Any) -> Any:
            step, examination = self._progress.step + 1, self._examination
            is_examined = examination is not None and step == self._task.examine
            with examination.watching() if examination and is_examined else nullcontext():
                result = step_fn(*args, **kwargs)
            if isinstance(result, Mapping):
                self._note(step, result)
            return result

        return loader, watched_step

    def _note(self, step: int, result: Mapping[str, Any]) -> None:
        loss, norm, items = (
            float(torch.as_tensor(result.get(name, default), dtype=torch.float64).detach().mean())
            for name, default in (("loss", 0), ("grad_norm", 0), ("items", 1))
        )
        if items:
            self._figures[step] = {"loss": loss, "grad_norm": norm, "items": items}
            if self._examination is not None and step == self._task.examine:
                self._examination.figures = self._figures[step]
        if self._task.examine is None and nonfinite_weights(self._model):
            self._overflowed_at = min(step, self._overflowed_at)
        self._bar.update()

    def _end_if_there(self) -> None:
        if self._progress.step >= self._task.until or self._progress.done:
            self._progress.meters.read_epoch()  # On a GPU, only this finds a loss that is NaN.
            self._end()

    def fail(self, error: Exception) -> None:
        self._end(error)

    def _end(self, error: Exception | None = None) -> NoReturn:
        self._bar.close()
        findings: dict[str, Any] = {"step": self._progress.step, "steps": self._figures}
        findings |= {"overflowed_at": self._overflowed_at, "error": None, "traceback": None}
        if error is not None:
            findings["error"] = f"{type(error).__name__}: {error}"
        if error is not None and not isinstance(error, RunError | UserError):
            findings["traceback"] = "".join(traceback.format_exception(error))
        if self._examination is not None:
            findings |= self._examination.conclude()
        # After any other error, the other processes may be elsewhere.
        self.leave(findings, together=error is None or isinstance(error, Diverged))
