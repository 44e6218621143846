"""One training process of a replay: it runs the run's script, with a watch on its steps."""

import json
import math
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from tqdm import tqdm

import trainlib
from trainlib.checkpoint import writer
from trainlib.cli.probe import refuse, refuse_other_loops, replace, run_script
from trainlib.cli.replay.examination import Examination
from trainlib.cli.replay.nonfinite import nonfinite_weights
from trainlib.cli.replay.scratch import Task
from trainlib.distributed.collectives import gather
from trainlib.distributed.launcher import is_main, rank, stop_with
from trainlib.errors import RunError, UserError
from trainlib.run.summary import diverged_at


class Watch:
    """Notes each step's loss, has one step examined, and ends the process at the task's end."""

    def __init__(self, task: Task, recipe: Any, model: Any, loader: Any, hooks: Any) -> None:
        self._task, self._progress = task, recipe.progress
        self._figures: dict[int, dict[str, float]] = {}  # What each step has returned.
        self._model, self._overflowed_at = model, math.inf
        self._examination: Examination | None = None
        if task.examine is not None:
            self._examination = Examination(task, recipe, model, loader, hooks)
        self._bar = tqdm(
            initial=self._progress.step,
            total=task.until,
            file=sys.stdout,
            leave=False,
            disable=None if is_main() and not task.pdb else True,
        )
        hooks.every(1)(self._end_if_there)
        if (task.examine or 0) > (self._progress.total_steps or math.inf):
            self._progress.step = self._progress.total_steps  # It need not train to find that out.
            self.end(None)

    def around(self, step_fn: Callable[..., Any]) -> Callable[..., Any]:
        def watched_step(*args: Any, **kwargs: Any) -> Any:
            step, examination = self._progress.step + 1, self._examination
            is_examined = examination is not None and step == self._task.examine
            with examination.watching() if examination and is_examined else nullcontext():
                result = step_fn(*args, **kwargs)
            if isinstance(result, Mapping):
                self._note(step, result)
            return result

        return watched_step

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
            self.end(None)

    def end(self, error: Exception | None) -> NoReturn:
        """Leave the findings, and exit before the run's final analysis and export."""
        self._bar.close()
        findings: dict[str, Any] = {"step": self._progress.step, "steps": self._figures}
        findings |= {"overflowed_at": self._overflowed_at, "error": None, "traceback": None}
        if error is not None:
            findings["error"] = f"{type(error).__name__}: {error}"
        if error is not None and not isinstance(error, RunError | UserError):
            findings["traceback"] = "".join(traceback.format_exception(error))
        if self._examination is not None:
            findings |= self._examination.conclude()
        torch.save(findings, Path(self._task.folder, f"findings-{rank()}.pt"))
        if error is None or diverged_at(str(error)):  # Otherwise the others may be elsewhere.
            with suppress(RuntimeError):
                gather(None)
        sys.stdout.flush()
        os._exit(0)


def main(task: Task, arguments: list[str]) -> None:
    start_run, train_one_epoch = trainlib.Run.__init__, trainlib.train_one_epoch
    recipes: list[Any] = []
    watches: list[Watch] = []
    guard = refuse_other_loops(task.script)

    def start_in_scratch(run: Any, cfg: Any, recipe: Any, *args: Any, **kwargs: Any) -> None:
        """These are set here, so that no script can lead the replay into the run's own folder."""
        cfg.output_dir, cfg.resume = str(Path(task.folder, "run")), task.checkpoint or "never"
        cfg.checkpoint.every, cfg.checkpoint.at_start = task.save_at, False
        cfg.log.trackers, cfg.log.profile, cfg.train.time_limit = [], False, None
        recipe.analyze = recipe.export = None
        recipes.append(recipe)
        start_run(run, cfg, recipe, *args, **kwargs)

    def train_watched(model: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        if not recipes or kwargs.get("progress") is not recipes[-1].progress:
            return train_one_epoch(model, loader, *args, **kwargs)  # Such as a teacher's training.
        if kwargs.get("hooks") is None:
            refuse(task.script)
        if not watches:
            guard.close()
            watches.append(Watch(task, recipes[-1], model, loader, kwargs["hooks"]))
        kwargs["step_fn"] = watches[0].around(kwargs.get("step_fn", trainlib.train_step))
        try:
            return train_one_epoch(model, loader, *args, **kwargs)
        except Exception as error:
            watches[0].end(error)

    trainlib.Run.__init__ = start_in_scratch  # type: ignore[method-assign, assignment]
    replace("train_one_epoch", train_watched)
    writer.SMALL = sys.maxsize  # So that a checkpoint is on the disk before this process exits.
    run_script(task.script, arguments)
    refuse(task.script)  # A watched script does not get to its end.


if __name__ == "__main__":
    given = Task(**json.loads(sys.argv[1]))
    stop_with(given.parent, grace=0)
    main(given, sys.argv[2:])
