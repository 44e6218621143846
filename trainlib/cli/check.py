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
from trainlib.distributed.collectives import gather
from trainlib.distributed.launcher import usable_cores
from trainlib.distributed.unwrapping import plain_state_dict
from trainlib.errors import RunError, UserError, name_some
from trainlib.internals.modules import ignored_by_ddp
from trainlib.optim.schedule import Schedule
from trainlib.recipe.attributes import Attributes, name_of
from trainlib.recipe.changes import changeable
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
            trial = Trial(recorder, script, arguments, folder, processes, is_quiet=True)
            trial.is_fork = name != "first"
            if recorder.halve_batch and devices == 1:  # Two processes cannot share a GPU.
                trial.environment["ACCELERATE_USE_CPU"] = "1"
            return trial.run()[0]

        def attempt(name: str, processes: int = 1, **changes: Any) -> Findings:
            """A trial's findings, or else the "error" that it has ended with."""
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
        # A whole trial that has the first one's bits shows that the command repeats itself.
        repeats = not all(_compare_bits(first, each.result()) for each in (workers, rarer))
        twice = None if repeats else _compare_bits(first, attempt("again"))
        run_nudged = partial(attempt, "nudged", halve_batch=True, nudge=True)
        on_two = _compare_processes(one.result(), two.result(), run_nudged)

    if twice and not on_two:
        on_two = NotTried("even one process does not repeat itself")
    with_workers = _compare_bits(first, workers.result())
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
        "every gradient has an optimizer": first["faults"].get("orphan", unguarded),
        "every parameter gets a gradient": _find_unused_parameters(first),
    }
    for title, reason in verdicts.items():
        verdict = "not tried:" if isinstance(reason, NotTried) else "FAILS "
        print(f"{title:<34}{verdict} {reason}" if reason else f"{title:<34}holds")
    return all(not reason or isinstance(reason, NotTried) for reason in verdicts.values())


def _compare_bits(first: Findings, other: Findings, cause: str | None = None) -> str | None:
    if "error" in other:
        return _failure(other)
    for step, bits in other["steps"].items():
        if bits != first["steps"][step]:
            return f"differs from step {step} on: {cause or _likely_cause(first, other)}"
    return None


def _compare_validations(first: Findings, rarer: Findings, *, repeats: bool) -> str | None:
    ways = " or ".join([*first["eval_hooks"], "state outside the model"])
    cause = f"validation changes the training, through {ways}" if repeats else None
    if (fault := _compare_bits(first, rarer, cause)) or first["validated"] != rarer["validated"]:
        return fault
    if any(first["validated"]):
        return NotTried("the schedule follows validation, or the script ignores eval.every")
    return NotTried("the run does not validate")


def _compare_processes(
    one: Findings, two: Findings, run_nudged: Callable[[], Findings]
) -> str | None:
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
    if max((gaps := _gaps(one, two)).values()) <= 1e-3:
        return None
    # Adam and low precision can amplify rounding a great deal. A nudged run shows how much.
    if "error" in (nudged := run_nudged()):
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
    message: str = findings["error"]
    return "it does not run: " + message.replace("\n", "\n    ")


def _gaps(one: Findings, other: Findings) -> dict[tuple[str, str], float]:
    """For each parameter, how far apart its movements are, and the sums of its gradients."""
    keys = [(kind, name) for kind in ("moves", "gradients") for name in one[kind]]
    return {(k, name): _distance(one[k][name], other[k].get(name, [])) for k, name in keys}


def _distance(ours: list[float], theirs: list[float]) -> float:
    """The distance between two vectors, relative to the length of the longer."""
    if len(ours) != len(theirs):
        return float(any(ours) or any(theirs))
    return math.dist(ours, theirs) / (max(math.hypot(*ours), math.hypot(*theirs)) or 1)


def _likely_cause(first: Findings, other: Findings) -> str:
    """Name what is in no checkpoint, and differs between the runs or changes as they go."""
    start = min(other["state"])
    before, after = first["state"][0], first["state"][STEPS - 1]
    ours, theirs = first["state"][start], other["state"][start]
    between = [key for key, value in ours.items() if theirs.get(key) != value]
    moving = [key for key, value in after.items() if before.get(key) != value]
    if names := name_some(between or moving, 3):
        return f"state outside state_dict ({names}). Make it a buffer, or compute it from progress"
    return "look for an unseeded generator, the clock, or the order of a set or a folder"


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
        cfg.train.max_steps, cfg.train.num_workers = 10**6, self.workers
        if self.halve_batch:
            half = -(-cfg.train.batch_size // 2)
            cfg.train.micro_batch_size = min(cfg.train.micro_batch_size or half, half)
        cfg.checkpoint.every = SAVE_AT
        cfg.eval.every, cfg.eval.metric, cfg.eval.patience = 2, "loss", None
        if self.validate_less and not cfg.steered_by_validation:
            cfg.eval.every, cfg.eval.at_start = 3, False  # The first falls inside an epoch.
        cfg.eval.max_samples = min(cfg.eval.max_samples or 10**9, 2 * cfg.train.batch_size)
        recipe.predict = None
        recipe.compute_metrics = lambda means, _: {"loss": 0.0} | means  # It may have no loss.

    def start(self, model: Any, loader: Any) -> None:
        self._model: nn.Module = self.hooks.shared["model"]
        self._loader, parameters = loader, self._model.named_parameters()
        self._initial = {name: _subsample(p) for name, p in parameters if not is_lazy(p)}
        self._trainable: set[str] = set()
        self._sums: dict[str, Any] = defaultdict(float)  # Of each parameter's gradients.
        self._findings: Findings = {"steps": {}, "state": {}, "faults": {}, "validated": []}
        logging.getLogger("trainlib").addFilter(self._note_fault)
        self.hooks.register(self)
        for thing in self.run.objects.values() if self.run else ():
            if isinstance(thing, Schedule):
                thing.collapses = False  # The trial's length is not the run's.

    def wrap(self, loader: Any, step_fn: Callable[..., Any]) -> tuple[Any, Any]:
        return _ShortEpochs(loader) if hasattr(loader, "global_batches") else loader, step_fn

    def _note_fault(self, record: logging.LogRecord) -> bool:
        if hasattr(record, "fault"):
            self._findings["faults"].setdefault(record.fault, record.getMessage())
        return True

    def on_eval_before(self, progress: Any) -> None:
        self._findings["validated"].append(progress.step)

    def on_step_before(self, progress: Any) -> None:
        self._findings["state"][progress.step] = self._unsaved_state()
        if self.nudge:
            _nudge(self._model)

    def on_backward_after(self) -> None:
        sums = self._sums
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad:
                self._trainable.add(name)
            if parameter.grad is not None:
                sums[name] = sums[name] + _subsample(parameter.grad)
        if "first_gradient" not in self._findings:
            self._findings["first_gradient"] = [x for n in sorted(sums) for x in sums[n].tolist()]

    def on_step_after(self, progress: Any) -> None:
        gradients = [p.grad for p in self._model.parameters() if p.requires_grad]
        weights = plain_state_dict(self._model).values()
        self._findings["steps"][progress.step] = digest(*weights, *gradients)
        if self.kill and progress.step == KILL_AT:
            if self.run is not None:
                self.run.writer.wait()
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        if progress.step == STEPS:
            findings = self._findings | self._final_findings()
            self.leave(findings | (self._compare_loss_with_parts() if self.check_loss else {}))

    def _final_findings(self) -> Findings:
        model, ignored = self._model, ignored_by_ddp(self._model)
        moves = {
            n: _subsample(model.get_parameter(n)) - start for n, start in self._initial.items()
        }
        shared = [p for name, p in model.named_parameters() if name not in ignored]
        return {
            "divided": getattr(self._loader, "is_divided", False),
            "workers": getattr(self._loader, "num_workers", 0),
            "eval_hooks": [n for n in (*dir(self.recipe.module), *dir(model)) if "on_eval_" in n],
            "unused": sorted(self._trainable - self._sums.keys()),
            "moves": {name: move.tolist() for name, move in moves.items()},
            "gradients": {name: total.tolist() for name, total in self._sums.items()},
            "buffers": {n: digest(b) for n, b in model.named_buffers() if not _NORM.search(n)},
            "in_sync": len(set(gather(digest(*shared)))) == 1,
            "has_run": self.run is not None,
        }

    def _compare_loss_with_parts(self) -> Findings:
        accelerator = self.hooks.shared["accelerator"]
        try:
            obstacle = check_loss(self._model, self.recipe, accelerator, self._loader.dataset)
        except UserError as fault:
            return {"loss_fault": str(fault)}
        return {"loss_obstacle": obstacle or ""}

    def _unsaved_state(self) -> dict[str, str]:
        """The numbers and the small tensors that might steer training, and are no weights."""
        attributes = Attributes(changeable(self._model, self.recipe, {}))
        paths, values, _ = attributes.read(0)
        state = {p: repr(v) for p, v in zip(paths, values, strict=True) if type(v) in (int, float)}
        saved = set(map(id, self._model.state_dict(keep_vars=True).values()))
        for path, value in attributes.mutables.items():
            if isinstance(value, list):
                state[path] = str(len(value))
            elif isinstance(value, Tensor | np.ndarray) and id(value) not in saved:
                state[path] = digest(value) if np.prod(value.shape) <= 1e6 else ""
        return {name_of(path): text for path, text in state.items()}


class _ShortEpochs:
    def __init__(self, loader: Any) -> None:
        self._loader, self.seed = loader, loader.seed
        steps = loader.steps_per_epoch
        self.steps_per_epoch = steps and min(steps, STEPS_PER_EPOCH)

    def global_batches(self, *, start: int, **where: Any) -> Iterator[Any]:
        return islice(self._loader.global_batches(start=start, **where), STEPS_PER_EPOCH - start)


def _subsample(tensor: Tensor) -> Tensor:
    """At most 1,000 of its values."""
    flat = tensor.detach().to_dense().flatten()
    flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
    return flat[:: len(flat) // 1000 + 1].cpu().double().nan_to_num(0, 0, 0)


@torch.no_grad()
def _nudge(model: nn.Module) -> None:
    """Disturb the weights by somewhat more than rounding does, with no random draw."""
    for p in filter(lambda p: p.requires_grad, model.parameters()):
        pattern = torch.arange(p.numel()).cos().view(p.shape).to(p)
        p.add_(p * pattern, alpha=max(1e-5, torch.finfo(p.dtype).eps))
