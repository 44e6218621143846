"""Means of what the steps report, and the check for a run that diverges."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainlib.distributed.collectives import gather
from trainlib.errors import Diverged, UserError
from trainlib.loop.losses import MONITOR_PREFIX, detached_copy, split_scalars

log = logging.getLogger("trainlib")

MAX_SKIPS_IN_A_ROW = 25  # Enough for fp16's loss scale to fall from 65536 to far below 1.
_MAX_PENDING = 1000  # The steps whose results may wait on the device.
NO_LABELS_ADVICE = (
    "A mean over no labels is NaN: if a batch can have none, let count_items(batch) count them."
)


def snapshot_scalars(scalars: Mapping[str, Tensor | float]) -> dict[str, Any]:
    """Return a snapshot of the scalars, without waiting for a GPU.

    Numbers and CPU tensors become floats. Other tensors are copied, for `to_floats` to read later.
    """
    return {
        name: float(value) if getattr(value, "is_cpu", True) else detached_copy(value)
        for name, value in scalars.items()
    }


def to_floats(rows: list[dict[str, Any]]) -> list[dict[str, float]]:
    """Replace the tensors in these snapshots with floats, in place, with one wait for the GPU."""
    on_device = [(row, name) for row in rows for name in row if type(row[name]) is not float]
    if on_device:
        values = torch.stack([row[name].float() for row, name in on_device]).tolist()
        for (row, name), value in zip(on_device, values, strict=True):
            row[name] = value
    return rows


def as_metrics(values: object, source: str) -> dict[str, float]:
    """Return a user's mapping of single numbers as floats. An error message names `source`."""
    if not isinstance(values, Mapping):
        raise UserError(f"{source} must give a mapping of metrics, not {type(values).__name__}.")
    scalars, rest = split_scalars(values)
    for name, value in rest.items():  # Arrays and tensors with one element are accepted too.
        if not hasattr(value, "reshape") or len(value.reshape(-1)) != 1:
            raise UserError(f"{source} must give single numbers, and '{name}' is not one.")
        scalars[str(name)] = value.item()
    return to_floats([snapshot_scalars(scalars)])[0]


class Means:
    """Weighted means by name."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[float, float]] = {}  # The weighted sum, and the total weight.

    def add(self, values: Mapping[str, float], weight: float) -> None:
        """Add each value to its mean. A weight of 0 adds nothing, not even NaN."""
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
        self.rates: dict[str, float] = {}  # The last step's learning rates.
        self._skips_in_a_row = 0
        self._recent = Means()  # Since the last `read_recent`.
        self._epoch = Means()
        self._pending: list[dict[str, Any]] = []  # Results that are not yet in the means.

    def record(self, step: int, result: Mapping[str, Any], rates: dict[str, float]) -> None:
        """Record a step's result on this process, as `train_one_epoch` does.

        Args:
            step: The step's number, counted from 1.
            result: Scalars by name, each a mean over `result["items"]`, as from `Step.update`.
            rates: The learning rates that the step used, by the names to log them under.
        """
        snapshot = snapshot_scalars(result)
        snapshot["#step"] = float(step)  # No metric has such a name.
        self._pending.append(snapshot)
        self.rates = rates
        # On a CPU the norm is free to read, so a divergence is reported at once. The norm is the
        # same on all processes, so they all flush together.
        norm_is_on_cpu = getattr(result.get("grad_norm"), "is_cpu", False)
        has_diverged = norm_is_on_cpu and not math.isfinite(snapshot["grad_norm"])
        if has_diverged or len(self._pending) >= _MAX_PENDING:
            self.flush()

    def flush(self) -> None:
        """Add up the waiting results, which reading and saving do by themselves.

        It raises `RunError` at a step that was neither finite nor skipped, or at 25 skips in a row.
        """
        pending = self._pending
        self._pending = []
        if pending:
            pending_by_rank = gather(to_floats(pending))
            for results in zip(*pending_by_rank, strict=True):
                step = int(results[0]["#step"])
                self._add_step(step, [result for result in results if result["items"]])

    def _add_step(self, step: int, results: list[dict[str, float]]) -> None:
        """Add one step to the means. `results` has one entry for each process that had items."""
        with_bad_loss = [r for r in results if not math.isfinite(r.get("loss", 0))]
        with_bad_gradient = [r for r in results if not math.isfinite(r.get("grad_norm", 0))]
        if with_bad_loss or with_bad_gradient:
            # One process's bad loss ruins the gradients of all, so it comes first as the cause.
            self._count_skip_or_raise(step, with_bad_loss + with_bad_gradient)
        else:
            self._skips_in_a_row = 0
        if with_bad_loss:  # The step was skipped, and it would make the means NaN.
            return
        for result in results:
            items = result.pop("items")
            del result["#step"]
            result.pop("skipped", None)
            if with_bad_gradient:  # As after an fp16 overflow. The loss still counts.
                result.pop("grad_norm", None)
            self._recent.add(result, items)
            self._epoch.add(result, items)

    def _count_skip_or_raise(self, step: int, bad_results: list[dict[str, float]]) -> None:
        """Count a step that was not finite. Raise if it was not skipped, or too many have been."""
        cause = _describe_nonfinite(bad_results[0])
        if not all(result.get("skipped") for result in bad_results):
            raise Diverged(
                f"Step {step}: {cause}. If no sample is at fault, try a lower lr, "
                f"train.clip_grad_norm, or train.on_nonfinite: skip. {NO_LABELS_ADVICE}",
                step,
            )
        self.skipped += 1
        self._skips_in_a_row += 1
        log.info(f"Step {step}: update skipped ({self.skipped} so far): {cause}.")
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            first_step = step - self._skips_in_a_row + 1
            raise Diverged(
                f"Giving up: all {self._skips_in_a_row} updates since step {first_step} were "
                f"skipped. At step {step}, {cause}. {NO_LABELS_ADVICE}",
                first_step,
            )

    def read_recent(self) -> dict[str, float]:
        """Return a row to log: the last rates, and the means since the last call as `train/...`."""
        self.flush()
        rates = self.rates
        means = self._recent.read()
        self.rates = {}
        self._recent = Means()
        if self.skipped and (rates or means):
            means["skipped"] = self.skipped
        return rates | {f"train/{name}": value for name, value in _as_logged(means).items()}

    def read_epoch(self) -> dict[str, float]:
        """Return the means of the epoch so far."""
        self.flush()
        return _as_logged(self._epoch.read())

    def start_epoch(self) -> None:
        """Reset the epoch's means."""
        self._epoch = Means()

    def state_dict(self) -> dict[str, Any]:
        """Return the sums so far. Call it on all processes."""
        self.flush()
        return {
            "recent": dict(self._recent.sums),
            "epoch": dict(self._epoch.sums),
            "rates": self.rates,
            "skipped": self.skipped,
            "streak": self._skips_in_a_row,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from saved sums.

        Args:
            state: What `state_dict` returned.
        """
        self._recent.sums = dict(state["recent"])
        self._epoch.sums = dict(state["epoch"])
        self.rates = state["rates"]
        self.skipped = state["skipped"]
        self._skips_in_a_row = state["streak"]
        self._pending = []


def _as_logged(means: dict[str, float]) -> dict[str, float]:
    """Return the means under the names to log them by.

    This takes `MONITOR_PREFIX` off again. If that gives two values one name, such as "grad_norm",
    the user's monitor keeps it, and the step's own value becomes "step/grad_norm".
    """
    logged = {}
    for name, mean in means.items():
        if MONITOR_PREFIX + name in means:
            logged[f"step/{name}"] = mean
        else:
            logged[name.removeprefix(MONITOR_PREFIX)] = mean
    return logged


def _describe_nonfinite(result: dict[str, float]) -> str:
    """Return what is not finite: the loss, with any monitors that are not, or else the gradient."""
    if math.isfinite(result.get("loss", 0)):
        return "the gradient is not finite"
    terms = []
    for name, value in result.items():
        if name not in ("loss", "grad_norm") and not math.isfinite(value):
            terms.append(f"{name} = {value}")
    details = f" ({', '.join(terms)})" if terms else ""
    return f"the loss is {result['loss']}{details}"
