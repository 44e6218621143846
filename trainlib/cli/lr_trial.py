"""The watcher of `trainlib lr`: it raises the rate at each step, and notes the loss."""

import math
from typing import Any, NoReturn

from torch.optim import Optimizer

from trainlib.cli.lr_curve import Curve
from trainlib.cli.trial import Watcher
from trainlib.distributed.unwrapping import optimizers_in
from trainlib.errors import RunError, UserError
from trainlib.optim.combined import as_one_optimizer
from trainlib.optim.schedule import base_rate, read_rates, set_lr


class RangeTest(Watcher):
    """Gives each step the next of these rates, and ends the process after the last."""

    def __init__(self, rates: list[float]) -> None:
        self._rates, self._curve = rates, Curve([], [])
        self._bases: dict[Optimizer, float] = {}  # Each optimizer's own rate, as it was built.
        self._base = 0.0  # That of the first.

    def adjust(self, cfg: Any, recipe: Any, run: Any = None) -> None:
        super().adjust(cfg, recipe, run)
        # So long that whatever follows the run's progress stays as it is at the start.
        cfg.train.max_steps, cfg.train.ema_decay, cfg.scheduler = 10**6, None, {"type": "constant"}
        cfg.eval.every, cfg.eval.at_start = None, False

    def start(self, model: Any, loader: Any) -> None:
        """The rate that is swept is the loop's optimizer's. All others keep their ratio to it."""
        optimizer = as_one_optimizer(self.hooks.shared["optimizer"])
        for thing in (optimizer, *(self.run.objects.values() if self.run else ())):
            for each in optimizers_in(thing).values():
                if any(group.get("lr") for group in each.param_groups):
                    self._bases[each] = base_rate(each, "initial_lr")
        if not read_rates(optimizer).get("lr"):
            raise UserError("The optimizer has no rate above 0 to vary. Set optimizer.lr.")
        self._base = base_rate(optimizer, "initial_lr")
        self.hooks.register(self)

    @property
    def _rate(self) -> float:
        return self._rates[len(self._curve.rates)]

    def on_step_before(self) -> None:
        for optimizer, base in self._bases.items():
            set_lr(optimizer, self._rate * base / self._base)

    def on_step_after(self, loss: Any, progress: Any) -> None:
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
        if len(self._curve.rates) == len(self._rates):
            self.finish("the range ended")
        if progress.done:
            self.finish("the run ended")

    def fail(self, error: Exception) -> None:
        """Weights that have blown up can make a step raise anything. That ends the curve."""
        if self._curve.rates and not isinstance(error, UserError):
            self.finish(f"the next step raised {type(error).__name__}: {error}".rstrip("."))

    def finish(self, ending: str) -> NoReturn:
        self.leave(vars(self._curve) | {"base": self._base, "ending": ending})
