"""Check a resume by its result: it must repeat the update that followed its checkpoint.

After each save, a run records how its next update moves a few entries of each tensor. That needs
no extra pass, and no knowledge of where the user keeps state. What a difference means depends on
the arithmetic:

    The same, and deterministic    A tensor that differs beyond its last bits stops the run.
    Otherwise, in fp32 on a CPU    A large difference in most tensors stops it.
    Otherwise                      Rounding has no bound, so a difference is only reported.

A learning rate is not subject to rounding, so a large difference there always stops it.
"""

import json
import logging
import os
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from trainlib.checkpoint.optimizers import flatten_optimizers
from trainlib.distributed.collectives import on_main
from trainlib.distributed.fsdp import local_tensor
from trainlib.distributed.processes import world_size
from trainlib.distributed.unwrapping import address, parameters_of, plain_state_dict
from trainlib.errors import UserError, name_some
from trainlib.internals.dynamo import has_compiled_anything

log = logging.getLogger("trainlib")

RECORD_FILE = ".next-update.json"
_ENTRIES = 32  # Of each tensor.
_RATES = "the learning rate"

# These are limits on `_gaps`. Lost state gives 0.035 and more, unless it has hardly any effect.
_TINY = 1e-4  # Threads that add to one sum in any order stay far below this.
_CLOSE = 0.01
_FAR = 0.03


@dataclass
class ResumeCheck:
    """Records the update after each save, and compares it when a resume makes it again.

    Call its methods on all processes. Process 0 looks at its own weights, or at its shards.

    Args:
        file: Holds the record. Only that of the newest checkpoint is kept.
        objects: What the checkpoints hold, by name.
        device: The device that trains.
        advice: How to declare more state, and how to continue anyway. With None, an update that
            differs gives a warning instead of an error.
        settings: The values, by name, that may change on resume although the update then does too.
        is_fp32: Whether the training is known to use no half precision.
        level: The logging level of the line that says whether the resume was checked.
    """

    file: Path
    objects: Mapping[str, Any]
    device: torch.device
    advice: str | None
    settings: Mapping[str, Any] = field(default_factory=dict)
    is_fp32: bool = False
    level: int = logging.INFO
    saved_step: int | None = None  # The step of the last checkpoint, until an update follows it.
    _before: dict[str, Tensor] = field(default_factory=dict)  # The sample at that step.
    _expected: Any = None  # The record to compare with, on process 0.

    def start(self, step: int | None, obstacle: str | None = None) -> None:
        """Begin a launch that has loaded the checkpoint of `step`, or with None a new training.

        `obstacle` is the caller's reason, if any, why the update cannot be the same as before.
        """

        def read_record() -> None:
            record = {}
            with suppress(OSError, ValueError):
                record = json.loads(self.file.read_bytes())
            reason = obstacle or self._find_obstacle(record, step)
            if reason is None:
                self._expected = record
                return
            self.file.unlink(missing_ok=True)  # A later launch must not take it for this one's.
            if step is not None:
                log.log(self.level, f"The resume is not checked: {reason}.")

        on_main(read_record)
        if step is not None:
            self.after_save(step)

    def _find_obstacle(self, record: Mapping[str, Any], step: int | None) -> str | None:
        """Return why the record cannot be compared with this launch's first update, or None."""
        if record.get("step", -1) != step:
            return "there is no record of the update that followed its checkpoint"
        changed = [name for name, now in self._settings().items() if record.get(name) != now]
        return f"{name_some(changed)} has changed" if changed else None

    def _settings(self) -> dict[str, Any]:
        return {"the number of processes": world_size(), **self.settings}

    def after_save(self, step: int) -> None:
        """Note the weights that the next update starts from. It does not wait for the device."""
        self.saved_step = step
        self._before = _sample(self.objects)

    def after_update(self) -> bytes | None:
        """Compare the update that followed `saved_step`, or return its record, to be written."""
        after = _sample(self.objects)
        record = {"step": self.saved_step, **self._settings()}
        self.saved_step = None

        def record_or_compare() -> bytes | None:
            record["arithmetic"] = _describe_arithmetic(self.device)
            record["before"] = {name: entries.tolist() for name, entries in self._before.items()}
            record["after"] = {name: entries.tolist() for name, entries in after.items()}
            expected, self._expected = self._expected, None
            if expected is None:
                return json.dumps(record).encode()
            has_half = any(entries.element_size() < 4 for entries in after.values())
            # The many iterations in one step of LBFGS amplify even fp32's rounding.
            has_lbfgs = any(isinstance(v, LBFGS) for v in flatten_optimizers(self.objects).values())
            self._compare(expected, record, self.is_fp32 and not (has_half or has_lbfgs))
            return None

        return on_main(record_or_compare)

    def _compare(self, then: Mapping[str, Any], now: Mapping[str, Any], is_fp32: bool) -> None:
        """Log whether the update of `now` repeats that of `then`, or raise if state was lost."""
        is_exact = now["arithmetic"] is not None and now["arithmetic"] == then["arithmetic"]
        gaps = _gaps(then["before"], then["after"], now["after"], is_exact=is_exact)
        rates_gap = gaps.get(_RATES, 0)
        if gaps.keys() <= {_RATES} and not rates_gap:
            log.log(self.level, "The resume is not checked: its first update moved no weight.")
            return

        worst = max(gaps, key=gaps.__getitem__)
        update = f"the update after step {now['step']}"
        is_identical = repr(now["after"]) == repr(then["after"])
        if is_identical or (gaps[worst] <= _CLOSE and not is_exact):
            how = "exactly" if is_identical else "apart from rounding"
            log.log(self.level, f"The resume is checked: it has repeated {update} {how}.")
            return
        if gaps[worst] <= _TINY:
            log.warning(
                f"The resume is not checked: {update} differs in its last bits. Some state with "
                "little effect may not be saved, or the order of a sum may vary."
            )
            return

        difference = f"{update} differs from before the stop, by {gaps[worst]:.2%} in {worst}"
        is_far = np.median(list(gaps.values())) > _FAR
        is_bounded = is_fp32 and self.device.type == "cpu"
        if not (is_exact or rates_gap > _FAR or (is_bounded and is_far)):
            log.log(
                logging.WARNING if is_far else self.level,
                f"The resume is not checked: {difference}. Rounding can do that with other "
                "hardware or threads, compiled code, or kernels that are not deterministic.",
            )
            return
        message = f"The resume is not exact: {difference}. Some state is not saved."
        if self.advice:
            raise UserError(f"{message} The checkpoint is intact.\n{self.advice}")
        log.warning(message)


def _sample(objects: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the learning rates, and a few entries of each tensor of the models and optimizers.

    Biases are left out. Before a norm layer, their gradient is nothing but rounding, which Adam
    scales up to a full step. Whatever changes a bias's update changes its weight's too.
    """
    tensors: dict[str, Any] = {}
    for name, model in objects.items():
        if isinstance(model, nn.Module):
            tensors |= {f"{name}.{key}": each for key, each in plain_state_dict(model).items()}
    in_models = set(map(address, tensors.values()))
    rates = []
    for name, optimizer in flatten_optimizers(objects).items():
        if isinstance(optimizer, Optimizer):
            rates += [float(group.get("lr") or 0) for group in optimizer.param_groups]
            for index, parameter in enumerate(parameters_of(optimizer)):
                if address(parameter) not in in_models:
                    tensors[f"tensor {index} of {name}"] = parameter

    sample = {_RATES: torch.tensor(rates, dtype=torch.float64, device="cpu")}
    for name, tensor in tensors.items():
        if address(tensor) and not name.endswith("bias"):
            values = local_tensor(tensor.detach())
            if values.is_floating_point() or values.is_complex():
                size = values.numel()
                sample[name] = values.flatten()[:: size // _ENTRIES + 1].clone().real
    return sample


def _gaps(
    before: Mapping[str, list[float]],
    then: Mapping[str, list[float]],
    now: Mapping[str, list[float]],
    *,
    is_exact: bool,
) -> dict[str, float]:
    """Return how differently two updates have moved each tensor that either has moved.

    A tensor's gap is the median of |now - then| / (|now - before| + |then - before|) over the
    entries that have moved, so it lies between 0 and 1.
    """
    gaps = {}
    for name in before.keys() & then.keys() & now.keys():
        if not len(before[name]) == len(then[name]) == len(now[name]):
            continue  # A buffer may change its shape.
        entries = np.array([before[name], then[name], now[name]])
        start, first, second = entries[:, np.isfinite(entries).all(0)]
        moved = abs(first - start) + abs(second - start)
        if moved.any():
            # A model that has converged moves by its last bits alone, and in any direction.
            last_bits = 0 if is_exact else 16 * np.finfo(np.float32).eps * abs(start).max()
            apart = np.maximum(abs(second - first) - last_bits, 0)
            gaps[name] = float(np.median(apart[moved > 0] / moved[moved > 0]))
    return dict(sorted(gaps.items()))


def _describe_arithmetic(device: torch.device) -> list[Any] | None:
    """Return all that decides how this process rounds, or None if it may not round alike twice."""
    is_deterministic = device.type == "cpu" or torch.are_deterministic_algorithms_enabled()
    # Which kernels a compiled model runs depends on the shapes that the process has seen so far.
    if not is_deterministic or torch.backends.cudnn.benchmark or has_compiled_anything():
        return None
    return [
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        _cpu_model(),
        torch.backends.cpu.get_cpu_capability(),
        sorted(
            f"{k}={v}" for k, v in os.environ.items() if k.startswith(("MKL", "ONEDNN", "DNNL"))
        ),
        torch.get_num_threads(),
        torch.__version__,
    ]


@cache
def _cpu_model() -> str:
    """Return the CPU's name and features, by which the math libraries choose their kernels."""
    with suppress(OSError):
        first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        return " ".join(re.findall(r"^(?:model name|flags|Features)\s*: (.*)", first_core, re.M))
    return platform.processor()
