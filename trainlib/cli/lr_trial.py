"""The process of `trainlib lr`: run a training script while its rate rises, and note the loss."""

import json
import math
import sys
from pathlib import Path
from typing import Any, NoReturn

from torch.optim import Optimizer

import trainlib
from trainlib.cli.lr_curve import Curve
from trainlib.cli.probe import refuse, refuse_other_loops, replace, run_script
from trainlib.distributed.unwrapping import optimizers_in
from trainlib.errors import RunError, UserError
from trainlib.optim.combined import as_one_optimizer
from trainlib.optim.schedule import base_rate, read_rates, set_lr


class RangeTest:
    """Gives each step the next of `trial["rates"]`, and ends the process after the last."""

    def __init__(self, trial: dict[str, Any]) -> None:
        self._trial, self._curve = trial, Curve([], [])
        self._bases: dict[Optimizer, float] = {}  # Each optimizer's own rate, as it was built.
        self._base = 0.0  # That of the first.
        self.saved: list[Any] = []  # What the script's Run saves. Optimizers may be among it.

    def start(self, optimizer: Any) -> None:
        """The rate that is swept is `optimizer`'s. All others keep their ratio to it."""
        optimizer = as_one_optimizer(optimizer)
        for thing in (optimizer, *self.saved):
            for each in optimizers_in(thing).values():
                if any(group.get("lr") for group in each.param_groups):
                    self._bases[each] = base_rate(each, "initial_lr")
        if not read_rates(optimizer).get("lr"):
            raise UserError("The optimizer has no rate above 0 to vary. Set optimizer.lr.")
        self._base = base_rate(optimizer, "initial_lr")

    @property
    def _rate(self) -> float:
        return float(self._trial["rates"][len(self._curve.rates)])

    def before_step(self) -> None:
        for optimizer, base in self._bases.items():
            set_lr(optimizer, self._rate * base / self._base)

    def after_step(self, loss: Any, progress: Any) -> None:
        if not math.isclose(progress.meters.rates["lr"], self._rate, rel_tol=1e-4):
            raise UserError("The step sets the learning rate itself, so it cannot be varied.")
        if loss is None and not self._curve.losses:
            raise UserError("The step returns no 'loss', so there is no curve to draw.")
        loss = self._curve.losses[-1] if loss is None else float(loss)  # It may have had no items.
        if not math.isfinite(loss):
            raise RunError(f"Step {progress.step}: the loss is {loss}.")
        self._curve.rates.append(self._rate)
        self._curve.losses.append(loss)
        if self._curve.has_blown_up:
            self.finish("the loss diverged")
        if len(self._curve.rates) == len(self._trial["rates"]):
            self.finish("the range ended")
        if progress.done:
            self.finish("the run ended")

    def fail(self, error: Exception) -> None:
        """Weights that have blown up can make a step raise anything. That ends the curve."""
        if self._curve.rates and not isinstance(error, UserError):
            self.finish(f"the next step raised {type(error).__name__}: {error}".rstrip("."))

    def finish(self, ending: str) -> NoReturn:
        report = vars(self._curve) | {"base": self._base, "ending": ending}
        Path(self._trial["report"]).write_text(json.dumps(report))
        raise SystemExit(0)  # Before the final validation, analysis and export.


def main(trial: dict[str, Any]) -> None:
    parse_config, train_one_epoch = trainlib.parse_config, trainlib.train_one_epoch
    test, guard = RangeTest(trial), refuse_other_loops(trial["script"])
    is_parsed = is_watched = False

    def parse_for_trial(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_parsed
        cfg, is_parsed = parse_config(*args, **kwargs), True
        cfg.mode, cfg.resume, cfg.output_dir = "train", "auto", trial["folder"]
        cfg.train.skip_steps = []
        # So long that whatever follows the run's progress stays as it is at the start.
        cfg.train.max_steps, cfg.train.time_limit, cfg.train.ema_decay = 10**6, None, None
        cfg.scheduler = {"type": "constant"}
        for job in (cfg.eval, cfg.checkpoint, cfg.analyze):
            job.every, job.at_start = None, False
        cfg.log.level, cfg.log.trackers, cfg.log.profile = "error", [], False
        return cfg

    class NotingRun(trainlib.Run):
        def resume(self, objects: Any) -> bool:
            test.saved.extend(objects.values())
            return super().resume(objects)

    def train_watched(model: Any, loader: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_watched
        if not is_watched:
            if not is_parsed or (hooks := kwargs.get("hooks")) is None:
                refuse(trial["script"])
            guard.close()
            test.start(optimizer)
            hooks.on("step:before")(test.before_step)
            hooks.on("step:after")(test.after_step)
            is_watched = True
        try:
            return train_one_epoch(model, loader, optimizer, *args, **kwargs)
        except Exception as error:
            test.fail(error)
            raise

    replace("parse_config", parse_for_trial)
    replace("Run", NotingRun)
    replace("train_one_epoch", train_watched)
    run_script(trial["script"], trial["arguments"])


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
