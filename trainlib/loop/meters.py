"""Means of what the steps report, and the watch for a run that diverges."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch

from trainlib.distributed.collectives import gather
from trainlib.errors import Diverged, UserError
from trainlib.loop.losses import MONITOR_PREFIX, copied, split_scalars

log = logging.getLogger("trainlib")

MAX_SKIPS_IN_A_ROW = 25  # Enough for fp16's loss scale to fall from 65536 to far below 1.
_MAX_PENDING = 1000
NO_LABELS_ADVICE = (
    "A mean over no labels is NaN: if a batch can have none, let count_items(batch) count them."
)


def hold(figures: Mapping[str, Any]) -> dict[str, Any]:
    """The scalars as they are now: floats, or copies of those that would mean a wait for a GPU."""
    return {
        name: float(value) if getattr(value, "is_cpu", True) else copied(value)
        for name, value in figures.items()
    }


def to_floats(rows: list[dict[str, Any]]) -> list[dict[str, float]]:
    """Read what `hold` has left on the device, in place and with one wait."""
    places = [(row, name) for row in rows for name in row if type(row[name]) is not float]
    if places:
        values = torch.stack([row[name].float() for row, name in places]).tolist()
        for (row, name), value in zip(places, values, strict=True):
            row[name] = value
    return rows


def as_figures(values: Any, source: str) -> dict[str, float]:
    """Single numbers of any type, as floats. `source` says whose they are, for a message."""
    if not isinstance(values, Mapping):
        raise UserError(f"{source} must give a mapping of figures, not {type(values).__name__}.")
    scalars, rest = split_scalars(values)
    for name, value in rest.items():
        if not hasattr(value, "reshape") or len(value.reshape(-1)) != 1:
            raise UserError(f"{source} must give single numbers, and '{name}' is not one.")
        scalars[str(name)] = value.item()
    return to_floats([hold(scalars)])[0]


class Means:
    """Weighted means by name."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[float, float]] = {}

    def add(self, values: Mapping[str, float], weight: float) -> None:
        """A weight of 0 adds nothing, not even NaN."""
        if weight:
            for name, value in values.items():
                total, weights = self.sums.get(name, (0.0, 0.0))
                self.sums[name] = total + value * weight, weights + weight

    def read(self) -> dict[str, float]:
        return {name: total / weights for name, (total, weights) in self.sums.items()}


class Meters:
    """The running means of what the steps return. Each `Progress` has one, as `progress.meters`.

    Results wait on the device until they are needed, and are then added in the order of their
    steps, so the means do not depend on when that happens. All processes must read together.

    Attributes:
        skipped: The updates that were dropped in the whole run for not being finite.
    """

    def __init__(self) -> None:
        self.skipped = 0
        self._streak = 0
        self._recent, self._epoch = Means(), Means()
        self.rates: dict[str, float] = {}
        self._pending: list[dict[str, Any]] = []

    def record(self, step: int, result: Mapping[str, Any], rates: dict[str, float]) -> None:
        """Note a step's result on this process, as `train_one_epoch` does.

        Args:
            step: The step's number, counted from 1.
            result: Scalars by name, each a mean over `result["items"]`, as from `Step.update`.
            rates: The learning rates that the step used, by the names to log them under.
        """
        figures = hold(result)
        figures["#step"] = float(step)
        self._pending.append(figures)
        self.rates = rates
        norm = result.get("grad_norm")  # The same on all processes, and free to read on a CPU.
        diverged = getattr(norm, "is_cpu", False) and not math.isfinite(figures["grad_norm"])
        if diverged or len(self._pending) >= _MAX_PENDING:
            self.flush()

    def flush(self) -> None:
        """Add up the waiting results, which reading and saving do by themselves.

        It raises `RunError` at a step that was neither finite nor skipped, or at 25 skips in a row.
        """
        pending, self._pending = self._pending, []
        if pending:
            for results in zip(*gather(to_floats(pending)), strict=True):
                self._add_step(int(results[0]["#step"]), [r for r in results if r["items"]])

    def _add_step(self, step: int, results: list[dict[str, float]]) -> None:
        """`results` are those of the processes that had items."""
        faults = [fault for result in results if (fault := _fault(result))]
        if faults and any(_fault(result) and not result.get("skipped") for result in results):
            raise Diverged(
                f"Step {step}: {_worst(faults)}. If no sample is at fault, try a lower lr, "
                f"train.clip_grad_norm, or train.on_nonfinite: skip. {NO_LABELS_ADVICE}",
                step,
            )
        self._count_skips(step, faults)
        if faults and not all(math.isfinite(result.get("loss", 0)) for result in results):
            return
        for result in results:
            items = result.pop("items")
            del result["#step"]
            result.pop("skipped", None)
            if faults:
                result.pop("grad_norm", None)
            self._recent.add(result, items)
            self._epoch.add(result, items)

    def _count_skips(self, step: int, faults: list[str]) -> None:
        self._streak = self._streak + 1 if faults else 0
        if faults:
            self.skipped += 1
            log.info(f"Step {step}: update skipped ({self.skipped} so far): {_worst(faults)}.")
        if self._streak >= MAX_SKIPS_IN_A_ROW:
            first = step - self._streak + 1
            raise Diverged(
                f"Giving up: all {self._streak} updates since step {first} were skipped. "
                f"At step {step}, {_worst(faults)}. {NO_LABELS_ADVICE}",
                first,
            )

    def read_recent(self) -> dict[str, float]:
        """Return a row to log: the last rates, and the means since the last call as `train/...`."""
        self.flush()
        rates, means = self.rates, self._recent.read()
        self.rates, self._recent = {}, Means()
        if self.skipped and (rates or means):
            means["skipped"] = self.skipped
        return rates | {f"train/{name}": value for name, value in _as_logged(means).items()}

    def read_epoch(self) -> dict[str, float]:
        """Return the means of the epoch so far."""
        self.flush()
        return _as_logged(self._epoch.read())

    def start_epoch(self) -> None:
        """Start the epoch's means anew."""
        self._epoch = Means()

    def state_dict(self) -> dict[str, Any]:
        """Return the sums so far. Call it on all processes."""
        self.flush()
        sums = {"recent": dict(self._recent.sums), "epoch": dict(self._epoch.sums)}
        return {**sums, "rates": self.rates, "skipped": self.skipped, "streak": self._streak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from saved sums.

        Args:
            state: What `state_dict` returned.
        """
        self._recent.sums, self._epoch.sums = dict(state["recent"]), dict(state["epoch"])
        self.rates, self.skipped, self._streak = state["rates"], state["skipped"], state["streak"]
        self._pending = []


def _as_logged(means: dict[str, float]) -> dict[str, float]:
    """A monitor keeps its name. If that is taken, the step's own figure becomes "step/<name>"."""
    logged = {}
    for name, mean in means.items():
        is_taken = MONITOR_PREFIX + name in means
        logged[f"step/{name}" if is_taken else name.removeprefix(MONITOR_PREFIX)] = mean
    return logged


def _fault(result: dict[str, float]) -> str | None:
    """What is wrong with a step. A monitor that is NaN beside a finite loss is no fault."""
    if not math.isfinite(result.get("loss", 0)):
        others = {k: v for k, v in result.items() if k not in ("loss", "grad_norm")}
        terms = ", ".join(f"{k} = {v}" for k, v in others.items() if not math.isfinite(v))
        return f"the loss is {result['loss']}" + (f" ({terms})" if terms else "")
    return None if math.isfinite(result.get("grad_norm", 0)) else "the gradient is not finite"


def _worst(faults: list[str]) -> str:
    """One process's bad loss spoils the gradient on all of them, so it is the one to name."""
    return next((fault for fault in faults if "loss" in fault), faults[0])
