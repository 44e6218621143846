"""`trainlib check`: train for a few steps in several ways, and say which promises hold."""

import logging
import math
import os
import re
import signal
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainlib.cli.trial import Findings, Trial, Watcher
from trainlib.data.attributes import digest
from trainlib.data.batches import ceil_div
from trainlib.distributed.collectives import gather
from trainlib.distributed.launcher import usable_cores
from trainlib.distributed.unwrapping import plain_state_dict
from trainlib.errors import RunError, UserError, name_some
from trainlib.internals.modules import ignored_by_ddp
from trainlib.optim.schedule import Schedule
from trainlib.recipe.attributes import Attributes, name_of
from trainlib.recipe.changes import change_roots
from trainlib.recipe.loss_check import check_loss

STEPS, STEPS_PER_EPOCH = 8, 2  # Epochs are cut short, so that the hooks at their ends act.
SAVE_AT, KILL_AT = 3, 5
_NORM = re.compile("running_(mean|var)$|num_batches_tracked$")  # They steer no training step.


class NotTried(str):
    """Why a promise could not be tested. A verdict is this, why it fails, or empty if it holds."""


def check(script: Path, arguments: list[str]) -> bool:
    """Print a table of what holds. Returns whether nothing fails."""
    devices = torch.accelerator.device_count()
    print(f"Running {STEPS} steps in several ways...", flush=True)
    threads = str(max(1, usable_cores() // 2))
    arguments = [*arguments, "--train.threads", threads, "--train.deterministic", "true"]
    arguments += ["--train.skip_steps", "[]", "--log.level", "warning"]  # The guards' level.
    with tempfile.TemporaryDirectory(prefix="trainlib-check-") as scratch:

        def launch(name: str, recorder: Recorder, processes: int = 1) -> Findings:
            folder = Path(scratch, name)
            trial = Trial(
                recorder,
                script,
                arguments,
                folder,
                processes,
                is_quiet=True,
                is_fork=name != "first",
            )
            if recorder.halve_batch and devices == 1:  # Two processes cannot share a GPU.
                trial.environment["ACCELERATE_USE_CPU"] = "1"
            return trial.run()[0]

        def attempt(name: str, processes: int = 1, **changes: Any) -> Findings:
            """Return a trial's findings, or else the "error" that it has ended with."""
            try:
                return launch(name, Recorder(**changes), processes)
            except (UserError, RunError) as error:
                return {"error": str(error), "is_refused": isinstance(error, UserError)}

        def kill_and_resume() -> Findings:
            attempt("killed", kill=True)
            findings = attempt("killed")
            if 1 in findings.get("steps", ()):
                return {"error": f"it started over, with no checkpoint of step {SAVE_AT}"}
            return findings

        with ThreadPoolExecutor(1 if devices else 2) as pool:
            reference = pool.submit(launch, "first", Recorder(check_loss=True))
            workers = pool.submit(attempt, "workers", workers=2)
            first = reference.result()
            if not any(map(any, first["moves"].values())):  # Then all trials would agree.
                print(f"Nothing was tried: no weight changed in {STEPS} steps.")
                return False
            resumed = pool.submit(kill_and_resume)
            rarer = pool.submit(attempt, "rarer", validate_less=True)
            two = pool.submit(attempt, "two", 2, halve_batch=True)
            one = pool.submit(attempt, "one", halve_batch=True)
        with_workers = _compare_bits(first, workers.result())
        twice = None
        # If either of these trials has the first one's bits, the command repeats itself.
        if with_workers and _compare_bits(first, rarer.result()):
            twice = _compare_bits(first, attempt("again"))
        run_nudged = partial(attempt, "nudged", halve_batch=True, nudge=True)
        on_two = _compare_processes(one.result(), two.result(), run_nudged)

    if twice and not on_two:
        on_two = NotTried("even one process does not repeat itself")
    if not with_workers and not workers.result()["workers"]:
        with_workers = NotTried("the script's loader has no workers")
    unguarded = None if first["has_run"] else NotTried("the script has no Run")
    verdicts = {
        "the same command twice": twice,
        f"killed at step {KILL_AT}, resumed from {SAVE_AT}": _compare_bits(first, resumed.result()),
        "with 2 loader workers": with_workers,
        "validating less often": _compare_validations(first, rarer.result(), repeats=not twice),
        "on 2 processes": on_two,
        "a batch against its parts": first.get("loss_fault") or NotTried(first["loss_obstacle"]),
        "every gradient has an optimizer": first.get("orphan", unguarded),
        "every parameter gets a gradient": _find_unused_parameters(first),
    }
    passed = True
    for title, reason in verdicts.items():
        if not reason:
            print(f"{title:<34}holds")
        elif isinstance(reason, NotTried):
            print(f"{title:<34}not tried: {reason}")
        else:
            print(f"{title:<34}FAILS  {reason}")
            passed = False
    return passed


def _compare_bits(first: Findings, other: Findings, cause: str | None = None) -> str | None:
    """Return a verdict on whether both trials had the same weights and gradients at each step."""
    if "error" in other:
        return _failure(other)
    for step, bits in other["steps"].items():
        if bits != first["steps"][step]:
            return f"differs from step {step} on: {cause or _likely_cause(first, other)}"
    return None


def _compare_validations(first: Findings, rarer: Findings, *, repeats: bool) -> str | None:
    """Return a verdict on whether validating less often leaves the training as it is."""
    ways = " or ".join([*first["eval_hooks"], "state outside the model"])
    cause = f"validation changes the training, through {ways}" if repeats else None
    fault = _compare_bits(first, rarer, cause)
    if fault or first["validated"] != rarer["validated"]:
        return fault
    if any(first["validated"]):
        return NotTried("the schedule follows validation, or the script ignores eval.every")
    return NotTried("the run does not validate")


def _compare_processes(
    one: Findings, two: Findings, run_nudged: Callable[[], Findings]
) -> str | None:
    """Return a verdict on whether two processes train as one does, apart from rounding."""
    if "error" in two:
        return _failure(two)
    if not two["in_sync"]:
        return f"their weights drift apart: {_likely_cause(two, two)}"
    if one.get("is_refused"):  # As when the recipe has a train_step of its own.
        return NotTried("they stay in step, but one process cannot take their shares in turn")
    if "error" in one:
        return _failure(one)
    if two["divided"]:
        return NotTried("they stay in step, but each reads its own part of the stream")
    if _distance(one.get("first_gradient", []), two.get("first_gradient", [])) > 1e-4:
        return f"the first gradient differs: {_likely_cause(one, two)}"
    gaps = _gaps(one, two)
    if max(gaps.values()) <= 1e-3:
        return None
    # Adam and low precision can amplify rounding a great deal. A nudged run shows how much.
    nudged = run_nudged()
    if "error" in nudged:
        return _failure(nudged)
    noise = _gaps(one, nudged)
    if all(gaps[key] <= 1e-3 + 5 * noise[key] for key in gaps):
        is_clear = median(gaps.values()) <= 1e-2
        return None if is_clear else NotTried("the weights differ, but rounding does as much")
    carried = name_some(name for name, own in one["buffers"].items() if own != two["buffers"][name])
    cause = carried and f"a buffer that the passes write ({carried}). DDP keeps that of process 0"
    return f"the weights differ after {STEPS} steps: {cause or _likely_cause(one, two)}"


def _find_unused_parameters(first: Findings) -> str | None:
    if "first_gradient" not in first:
        return NotTried('the step fires no "backward:after"')
    names = name_some(first["unused"])
    return names and f"no gradient for {names}: use them in the loss, or freeze them"


def _failure(findings: Findings) -> str:
    return f"it does not run: {findings['error']}".replace("\n", "\n    ")


def _gaps(one: Findings, other: Findings) -> dict[tuple[str, str], float]:
    """Return how far apart two trials are in each parameter's movement and summed gradient."""
    gaps = {}
    for kind in ("moves", "gradients"):
        for name, values in one[kind].items():
            gaps[kind, name] = _distance(values, other[kind].get(name, []))
    return gaps


def _distance(ours: list[float], theirs: list[float]) -> float:
    """Return the distance between two vectors, relative to the length of the longer."""
    if len(ours) != len(theirs):
        return float(any(ours) or any(theirs))
    return math.dist(ours, theirs) / (max(math.hypot(*ours), math.hypot(*theirs)) or 1)


def _likely_cause(first: Findings, other: Findings) -> str:
    """Name what is in no checkpoint, and differs between the runs or changes as they go."""
    start = min(other["state"])
    between_runs = _changed_keys(first["state"][start], other["state"][start])
    over_time = _changed_keys(first["state"][STEPS - 1], first["state"][0])
    if names := name_some(between_runs or over_time, 3):
        return f"state outside state_dict ({names}). Return it from build_state"
    return "look for an unseeded generator, the clock, or the order of a set or a folder"


def _changed_keys(state: dict[str, str], other: dict[str, str]) -> list[str]:
    return [key for key, value in state.items() if other.get(key) != value]


@dataclass
class Recorder(Watcher):
    """Records the steps of one trial. Its fields say how that differs from the first trial."""

    workers: int = 0
    kill: bool = False
    validate_less: bool = False
    halve_batch: bool = False  # The micro-batches are at most half a batch.
    nudge: bool = False
    check_loss: bool = False

    def adjust(self, cfg: Any, recipe: Any, run: Any = None) -> None:
        super().adjust(cfg, recipe, run)
        cfg.train.max_steps = 10**6
        cfg.train.num_workers = self.workers
        if self.halve_batch:
            half = ceil_div(cfg.train.batch_size, 2)
            cfg.train.micro_batch_size = min(cfg.train.micro_batch_size or half, half)
        cfg.checkpoint.every = SAVE_AT
        cfg.eval.every = 2
        cfg.eval.metric = "loss"
        cfg.eval.patience = None
        if self.validate_less and not cfg.steered_by_validation:
            cfg.eval.every = 3  # The first falls inside an epoch.
            cfg.eval.at_start = False
        cfg.eval.max_samples = min(cfg.eval.max_samples or 10**9, 2 * cfg.train.batch_size)
        recipe.predict = None
        recipe.compute_metrics = lambda means, _: {"loss": 0.0} | means  # It may have no loss.

    def start(self, model: Any, loader: Any) -> None:
        self._loader = loader
        self._initial = {
            name: _subsample(parameter)
            for name, parameter in self.model.named_parameters()
            if not is_lazy(parameter)
        }
        self._trainable: set[str] = set()
        self._sums: dict[str, Any] = defaultdict(float)  # Of each parameter's gradients.
        self._findings: Findings = {"steps": {}, "state": {}, "validated": []}
        logging.getLogger("trainlib").addFilter(self._record_fault)
        for thing in self.run.objects.values() if self.run else ():
            if isinstance(thing, Schedule):
                thing.collapses = False  # The trial's length is not the run's.

    def wrap(self, loader: Any, step_fn: Callable[..., Any]) -> tuple[Any, Any]:
        return _ShortEpochs(loader) if hasattr(loader, "global_batches") else loader, step_fn

    def _record_fault(self, record: logging.LogRecord) -> bool:
        """Keep a guard's first warning under the name of its fault. Every record is let through."""
        if hasattr(record, "fault"):
            self._findings.setdefault(record.fault, record.getMessage())
        return True

    def on_eval_before(self, progress: Any) -> None:
        self._findings["validated"].append(progress.step)

    def on_step_before(self, progress: Any) -> None:
        self._findings["state"][progress.step] = self._unsaved_state()
        if self.nudge:
            _nudge(self.model)

    def on_backward_after(self) -> None:
        sums = self._sums
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                self._trainable.add(name)
            if parameter.grad is not None:
                sums[name] = sums[name] + _subsample(parameter.grad)
        if "first_gradient" not in self._findings:
            self._findings["first_gradient"] = [x for n in sorted(sums) for x in sums[n].tolist()]

    def on_step_after(self, progress: Any) -> None:
        gradients = [p.grad for p in self.model.parameters() if p.requires_grad]
        weights = plain_state_dict(self.model).values()
        self._findings["steps"][progress.step] = digest(*weights, *gradients)
        if self.kill and progress.step == KILL_AT:
            if self.run is not None:
                self.run.writer.wait()
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        if progress.step == STEPS:
            findings = self._findings | self._final_findings()
            if self.check_loss:
                findings |= self._compare_loss_with_parts()
            self.leave(findings)

    def _final_findings(self) -> Findings:
        model = self.model
        moves = {}
        for name, start in self._initial.items():
            moves[name] = (_subsample(model.get_parameter(name)) - start).tolist()
        ignored = ignored_by_ddp(model)
        shared = [p for name, p in model.named_parameters() if name not in ignored]
        return {
            "divided": getattr(self._loader, "is_divided", False),
            "workers": getattr(self._loader, "num_workers", 0),
            "eval_hooks": [n for n in (*dir(self.recipe.module), *dir(model)) if "on_eval_" in n],
            "unused": sorted(self._trainable - self._sums.keys()),
            "moves": moves,
            "gradients": {name: total.tolist() for name, total in self._sums.items()},
            "buffers": {n: digest(b) for n, b in model.named_buffers() if not _NORM.search(n)},
            "in_sync": len(set(gather(digest(*shared)))) == 1,
            "has_run": self.run is not None,
        }

    def _compare_loss_with_parts(self) -> Findings:
        try:
            obstacle = check_loss(self.model, self.recipe, self.accelerator, self._loader.dataset)
        except UserError as fault:
            return {"loss_fault": str(fault)}
        return {"loss_obstacle": obstacle or ""}

    def _unsaved_state(self) -> dict[str, str]:
        """Return the numbers and small tensors that might steer training, and are no weights."""
        attributes = Attributes(change_roots(self.model, self.recipe, {}))
        paths, values, _ = attributes.read(0)
        state = {p: repr(v) for p, v in zip(paths, values, strict=True) if type(v) in (int, float)}
        saved = set(map(id, self.model.state_dict(keep_vars=True).values()))
        for path, value in attributes.mutables.items():
            if isinstance(value, list):
                state[path] = str(len(value))
            elif isinstance(value, Tensor | np.ndarray) and id(value) not in saved:
                state[path] = digest(value) if np.prod(value.shape) <= 1e6 else ""
        return {name_of(path): text for path, text in state.items()}


class _ShortEpochs:
    """A loader whose epochs end after `STEPS_PER_EPOCH` steps."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.seed = loader.seed
        steps = loader.steps_per_epoch
        self.steps_per_epoch = steps and min(steps, STEPS_PER_EPOCH)

    def global_batches(self, *, start: int, **where: Any) -> Iterator[Any]:
        return islice(self._loader.global_batches(start=start, **where), STEPS_PER_EPOCH - start)


def _subsample(tensor: Tensor) -> Tensor:
    """Return at most 1,000 evenly spaced values of the tensor, as finite real numbers."""
    flat = tensor.detach().to_dense().flatten()
    flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
    return flat[:: len(flat) // 1000 + 1].cpu().double().nan_to_num(0, 0, 0)


@torch.no_grad()
def _nudge(model: nn.Module) -> None:
    """Disturb the weights by somewhat more than rounding does, with no random draw."""
    for p in model.parameters():
        if p.requires_grad:
            pattern = torch.arange(p.numel()).cos().view(p.shape).to(p)
            p.add_(p * pattern, alpha=max(1e-5, torch.finfo(p.dtype).eps))
