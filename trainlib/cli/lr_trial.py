"""The process of `trainlib lr`: run a training script while its rate rises, and note the loss."""

import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from torch.optim import Optimizer

import trainlib
from trainlib.arguments import parameters
from trainlib.cli.lr_curve import DIVERGED, Curve
from trainlib.cli.probe import refuse, refuse_other_loops, replace, run_script
from trainlib.config.fields import flatten
from trainlib.distributed.unwrapping import optimizers_in
from trainlib.errors import RunError, UserError
from trainlib.optim.combined import as_one_optimizer
from trainlib.optim.schedule import base_rate, read_rates, set_lr
from trainlib.run.importing import own_function


def _is_among(rate: float, rates: Iterable[float]) -> bool:
    return any(math.isclose(rate, other) for other in rates)


def _rates_in_config(settings: dict[str, Any], recipe: Any, bases: list[float]) -> dict[str, float]:
    """Those that are in use. An optimizer that is built by hand may ignore them."""
    flat = flatten(settings)
    rates = {key: flat[key] for key in ("lr", "rest.lr") if isinstance(flat.get(key), int | float)}
    if build := own_function(recipe, "build_optimizers"):
        named, takes_any = parameters(build)
        used = [key for key in rates if takes_any or key.partition(".")[0] in named]
    else:
        used = [key for key in rates if _is_among(rates[key], bases)]
    return {f"optimizer.{key}": rates[key] for key in used}


class RangeTest:
    """Gives each step the next of `trial["rates"]`, and ends the process after the last."""

    def __init__(self, trial: dict[str, Any]) -> None:
        self._trial, self._curve = trial, Curve([], [])
        self._bases: dict[Optimizer, float] = {}  # Each optimizer's own rate, as it was built.
        self._base = 0.0  # That of the first.
        self._report: dict[str, Any] = {}
        self.recipe: Any = None  # The recipe's module, where the script has a Run.
        self.saved: list[Any] = []  # What that saves. More optimizers may be among it.

    def start(self, optimizer: Any, settings: dict[str, Any]) -> None:
        """The rate that is swept is `optimizer`'s. All others keep their ratio to it."""
        optimizer = as_one_optimizer(optimizer)
        for thing in (optimizer, *self.saved):
            for each in optimizers_in(thing).values():
                if any(group.get("lr") for group in each.param_groups):
                    self._bases[each] = base_rate(each, "initial_lr")
        groups = read_rates(optimizer)
        if not groups.pop("lr", None):
            raise UserError("The optimizer has no rate above 0 to vary. Set optimizer.lr.")
        self._base = base_rate(optimizer, "initial_lr")
        bases = list(self._bases.values())
        given = _rates_in_config(settings, self.recipe, bases)
        self._report = {
            "base": self._base,
            "groups": {name.removeprefix("lr/"): rate for name, rate in groups.items()},
            "settings": given,
            "has_own_rates": not all(_is_among(base, given.values()) for base in bases),
        }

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
        self._curve.add(self._rate, loss)
        if self._curve.has_blown_up:
            self.finish(DIVERGED)
        if len(self._curve.rates) == len(self._trial["rates"]):
            self.finish("the range ended")
        if progress.done:
            self.finish("the run ended")

    def fail(self, error: Exception) -> None:
        """Weights that have blown up can make a step raise anything. That ends the curve."""
        if self._curve.rates and not isinstance(error, UserError):
            is_nonfinite = isinstance(error, RunError) and str(error).startswith("Step ")
            cause = f"the next step raised {type(error).__name__}: {error}"
            self.finish(DIVERGED if is_nonfinite else cause)

    def finish(self, ending: str) -> NoReturn:
        report = self._report | vars(self._curve) | {"ending": ending}
        Path(self._trial["report"]).write_text(json.dumps(report))
        raise SystemExit(0)  # Before the final validation, analysis and export.


def main(trial: dict[str, Any]) -> None:
    parse_config, train_one_epoch = trainlib.parse_config, trainlib.train_one_epoch
    test, guard = RangeTest(trial), refuse_other_loops(trial["script"])
    configs: list[Any] = []
    is_watched = False

    def parse_for_trial(*args: Any, **kwargs: Any) -> Any:
        configs.append(cfg := parse_config(*args, **kwargs))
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
        def __init__(self, cfg: Any, recipe: Any, *args: Any, **kwargs: Any) -> None:
            test.recipe = recipe.module
            super().__init__(cfg, recipe, *args, **kwargs)

        def resume(self, objects: Any) -> bool:
            test.saved.extend(objects.values())
            return super().resume(objects)

    def train_watched(model: Any, loader: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_watched
        if not is_watched:
            if not configs or (hooks := kwargs.get("hooks")) is None:
                refuse(trial["script"])
            guard.close()
            test.start(optimizer, configs[-1].optimizer)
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
