"""The watcher of `trainlib check`: it lets a script train for a few steps, and reports on them."""

import logging
import os
import re
import signal
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainlib.cli.trial import Findings, Watcher
from trainlib.data.attributes import digest
from trainlib.distributed.collectives import gather
from trainlib.distributed.unwrapping import plain_state_dict
from trainlib.errors import UserError
from trainlib.internals import ignored_by_ddp
from trainlib.recipe.attributes import Attributes, name_of
from trainlib.recipe.changes import changeable
from trainlib.recipe.loss_check import check_loss

STEPS, STEPS_PER_EPOCH = 8, 2  # Epochs are cut short, so that the hooks at their ends act.
SAVE_AT, KILL_AT = 3, 5
NOT_TRIED = "not tried: "
_NORM = re.compile("running_(mean|var)$|num_batches_tracked$")  # They steer no training step.


@dataclass
class Probe(Watcher):
    """Its fields say how this trial differs from the first."""

    workers: int = 0
    kill: bool = False
    validate_less: bool = False
    halve: bool = False  # The micro-batches are at most half a batch.
    nudge: bool = False
    check_loss: bool = False

    def adjust(self, cfg: Any, recipe: Any, run: Any = None) -> None:
        super().adjust(cfg, recipe, run)
        cfg.train.max_steps, cfg.train.num_workers = 10**6, self.workers
        if self.halve:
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
        self._initial = {name: _sample(p) for name, p in parameters if not is_lazy(p)}
        self._trainable: set[str] = set()
        self._sums: dict[str, Any] = defaultdict(float)  # Of each parameter's gradients.
        self._report: Findings = {"steps": {}, "state": {}, "faults": {}, "validated": []}
        logging.getLogger("trainlib").addFilter(self._note_fault)
        self.hooks.register(self)

    def replace(self, loader: Any, step_fn: Callable[..., Any]) -> tuple[Any, Any]:
        return _ShortEpochs(loader) if hasattr(loader, "global_batches") else loader, step_fn

    def _note_fault(self, record: logging.LogRecord) -> bool:
        if hasattr(record, "fault"):
            self._report["faults"].setdefault(record.fault, record.getMessage())
        return True

    def on_eval_before(self, progress: Any) -> None:
        self._report["validated"].append(progress.step)

    def on_step_before(self, progress: Any) -> None:
        self._report["state"][progress.step] = self._loose_state()
        if self.nudge:
            _nudge(self._model)

    def on_backward_after(self) -> None:
        sums = self._sums
        for name, parameter in self._model.named_parameters():
            if parameter.requires_grad:
                self._trainable.add(name)
            if parameter.grad is not None:
                sums[name] = sums[name] + _sample(parameter.grad)
        self._report.setdefault("gradient", [x for n in sorted(sums) for x in sums[n].tolist()])

    def on_step_after(self, progress: Any) -> None:
        gradients = [p.grad for p in self._model.parameters() if p.requires_grad]
        weights = plain_state_dict(self._model).values()
        self._report["steps"][progress.step] = digest(*weights, *gradients)
        if self.kill and progress.step == KILL_AT:
            if self.run is not None:
                self.run.writer.wait()
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        if progress.step == STEPS:
            self.leave(self._report | self._at_the_end())

    def _at_the_end(self) -> Findings:
        model, ignored = self._model, ignored_by_ddp(self._model)
        moves = {n: _sample(model.get_parameter(n)) - start for n, start in self._initial.items()}
        shared = [p for name, p in model.named_parameters() if name not in ignored]
        return {
            "divided": getattr(self._loader, "is_divided", False),
            "workers": getattr(self._loader, "num_workers", 0),
            "eval_hooks": [n for n in (*dir(self.recipe.module), *dir(model)) if "on_eval_" in n],
            "idle": sorted(self._trainable - self._sums.keys()),
            "moves": {name: move.tolist() for name, move in moves.items()},
            "gradients": {name: total.tolist() for name, total in self._sums.items()},
            "buffers": {n: digest(b) for n, b in model.named_buffers() if not _NORM.search(n)},
            "in_step": len(set(gather(digest(*shared)))) == 1,
            "loss": self.check_loss and self._fault_of_the_loss(),
        }

    def _fault_of_the_loss(self) -> str | None:
        try:
            obstacle = check_loss(self._model, self.recipe, self.hooks.shared["accelerator"])
        except UserError as fault:
            return str(fault)
        return obstacle and NOT_TRIED + obstacle

    def _loose_state(self) -> dict[str, str]:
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


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().to_dense().flatten()
    flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
    return flat[:: len(flat) // 1000 + 1].double().nan_to_num(0, 0, 0)


@torch.no_grad()
def _nudge(model: nn.Module) -> None:
    """Disturb the weights by somewhat more than rounding does, with no random draw."""
    for p in filter(lambda p: p.requires_grad, model.parameters()):
        pattern = torch.arange(p.numel()).cos().view(p.shape).to(p)
        p.add_(p * pattern, alpha=max(1e-5, torch.finfo(p.dtype).eps))
