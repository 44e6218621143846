"""What runs in a replay's training processes. During a step it only reads, so that the step stays
the run's own, bit for bit.
"""

import inspect
import math
import pdb
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
from filelock import FileLock
from tqdm import tqdm

from trainlib.checkpoint.model_weights import keys_that_must_be_finite
from trainlib.checkpoint.weight_files import write_weights
from trainlib.checkpoint.weights import load_weights
from trainlib.cli.replay.batches import copy_batch, is_finite
from trainlib.cli.replay.layers import LayerNorms
from trainlib.cli.replay.samples import ForwardPass, SampleLosses
from trainlib.cli.trial import Findings, Watcher
from trainlib.data.batches import GlobalBatch
from trainlib.data.generated import GeneratedData
from trainlib.distributed.collectives import on_main
from trainlib.distributed.fsdp import gather_state, is_sharded, local_tensor
from trainlib.distributed.processes import is_main
from trainlib.distributed.unwrapping import plain_state_dict, unwrap
from trainlib.errors import Diverged, RunError, UserError
from trainlib.loop.losses import LossModule
from trainlib.seeding import get_generators, keeping_generators

BEFORE, AFTER = "weights-before.safetensors", "weights-after.safetensors"


@dataclass
class ReplayWatcher(Watcher):
    """Trains from the checkpoint to the last step, and records each step's metrics."""

    checkpoint: Path | None
    last_step: int
    save_at: int | None = None
    pdb: bool = False

    def adjust(self, cfg: Any, recipe: Any, run: Any = None) -> None:
        super().adjust(cfg, recipe, run)
        cfg.resume = str(self.checkpoint or "never")
        cfg.checkpoint.every = self.save_at

    def start(self, model: Any, loader: Any) -> None:
        self._progress = self.recipe.progress
        self._metrics: dict[int, dict[str, float]] = {}
        self._overflows: dict[int, list[str]] = {}
        has_bar = is_main() and sys.stdout.isatty() and not self.pdb
        steps = self.last_step - self._progress.step
        self._bar = tqdm(total=steps, file=sys.stdout, leave=False, disable=not has_bar)
        self.hooks.every(1)(self.between_steps)

    def wrap(self, loader: Any, step_fn: Callable[..., Any]) -> tuple[Any, Any]:
        return loader, partial(self.make_step, step_fn)

    def make_step(self, step_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the script's step, and record its metrics and the weights that it overflows."""
        step = self._progress.step + 1
        result = step_fn(*args, **kwargs)
        if isinstance(result, Mapping) and result.get("items", 1):
            self._metrics[step] = {
                name: torch.as_tensor(result.get(name, default), dtype=torch.float64, device="cpu")
                .mean()
                .item()
                for name, default in (("loss", 0), ("grad_norm", 0), ("items", 1))
            }
        state = plain_state_dict(self.model)
        for name in keys_that_must_be_finite(self.model):
            if name in state and not is_finite(local_tensor(state[name])):
                self._overflows.setdefault(step, []).append(name)
        return result

    def between_steps(self) -> None:
        self._bar.update()
        if self._progress.step >= self.last_step or self._progress.done:
            self._progress.meters.read_epoch()  # On a GPU, only this finds a loss that is NaN.
            self._end(None)

    def fail(self, error: Exception) -> None:
        self._end(error)

    def _end(self, error: Exception | None) -> NoReturn:
        self._bar.close()
        is_foreign = error is not None and not isinstance(error, RunError | UserError)
        findings = {
            "step": self._progress.step,
            "metrics": self._metrics,
            "overflows": self._overflows,
            "ended_at": time.time(),
            "error": error and f"{type(error).__name__}: {error}",
            "traceback": "".join(traceback.format_exception(error)) if is_foreign else None,
        }
        # After any other error, the other processes may be elsewhere.
        together = error is None or (isinstance(error, Diverged) and error.step is not None)
        self.leave(findings | self._step_findings(), together=together)

    def _step_findings(self) -> Findings:
        return {}


@dataclass
class StepInspector(ReplayWatcher):
    """Also records one step, and at the end runs its samples with the weights from before it."""

    step: int = 0

    def start(self, model: Any, loader: Any) -> None:
        super().start(model, loader)
        self._loss_module = unwrap(model, keep_loss=True)
        self._is_generated = isinstance(getattr(loader, "dataset", None), GeneratedData)
        self._layers = LayerNorms(self.model)
        self._passes: dict[int, ForwardPass] = {}  # By the seed that each starts with.
        self._counters: dict[str, Any] = {}  # The progress before the step, once that has begun.

    @property
    def _is_at_step(self) -> bool:
        return bool(self._progress.step + 1 == self.step)

    def on_step_before(self, batch: GlobalBatch) -> None:
        if not self._is_at_step:
            return
        device = self.accelerator.device
        self._counters = self._progress.counters()
        self._modes = {name: module.training for name, module in self.model.named_modules()}
        self._save_weights(BEFORE)
        for place, micro in enumerate(batch.micro_batches):
            # Nothing tells which samples a collate function has dropped.
            is_known = not (micro.dropped or self._is_generated)
            indices = micro.indices.tolist() if micro.indices is not None and is_known else None
            with keeping_generators(device):
                batch.reseed("forward", device, micro)
                seed = place if batch.seed is None else torch.initial_seed()
                data = copy_batch(micro.data)
                generators = get_generators(device)
            if micro.samples:
                self._passes[seed] = ForwardPass(
                    micro.number, micro.samples, indices, data, generators
                )

    def _current_pass(self) -> ForwardPass | None:
        return self._passes.get(torch.initial_seed()) if self._is_at_step else None

    def on_forward_before(self, batch: Any) -> None:
        """Hooks and the script may change a micro-batch on its way to the loss."""
        current = self._current_pass()
        if current and not current.has_run:
            current.data = copy_batch(batch)
            current.generators = get_generators(self.accelerator.device)

    def on_backward_before(self) -> None:
        if current := self._current_pass():
            current.has_run = True  # So a closure's later passes are left out.

    def on_backward_after(self) -> None:
        if self._is_at_step:
            self._layers.record_gradients()

    def make_step(self, step_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._is_at_step:
            return super().make_step(step_fn, *args, **kwargs)
        with ExitStack() as stack:
            stack.enter_context(self._layers.measuring())
            if isinstance(self._loss_module, LossModule):
                add_hook = self._loss_module.register_forward_pre_hook
                stack.enter_context(add_hook(lambda _, inputs: self.on_forward_before(inputs[0])))
            if self.pdb:
                stack.enter_context(_stopping_in_the_loss(self.recipe.module, self.folder))
            result = super().make_step(step_fn, *args, **kwargs)
        self._save_weights(AFTER)  # This step may end the run before any job is due.
        return result

    def between_steps(self) -> None:
        if self._progress.step == self.step:  # Hooks may have changed them since the update.
            self._save_weights(AFTER)
        super().between_steps()

    def _save_weights(self, name: str) -> None:
        state = gather_state(plain_state_dict(self.model))
        metadata = {"info": self.recipe.info, "progress": self._progress.counters()}
        on_main(lambda: write_weights(self.folder / name, state, metadata))

    def _step_findings(self) -> Findings:
        """Return the step's layers and samples. It uses no other process: those may have failed."""
        if not self._counters:
            return {}
        model = self.model
        passes = list(self._passes.values())
        if is_sharded(model):  # Its forward pass would wait for the other processes.
            model = self.recipe.build_model(whole=True).to(self.accelerator.device)
        load_weights(model, self.folder / BEFORE)
        for name, module in model.named_modules():
            module.training = self._modes.get(name, module.training)
        vars(self._progress).update(self._counters)

        metrics = self._metrics.get(self.step, {}).values()
        all_finite = all(map(math.isfinite, metrics)) and self.step not in self._overflows
        losses = SampleLosses(model, self.recipe, self.accelerator, with_gradients=not all_finite)
        with torch.compiler.set_stance("force_eager"):
            return {
                "layers": self._layers.rows(),
                "faults": {} if all_finite else losses.trace_nonfinite(passes),
                "micro_batches": [losses.describe(each) for each in passes],
            }


@contextmanager
def _stopping_in_the_loss(recipe: Any, folder: Path) -> Iterator[None]:
    """Open pdb at each call of the recipe's loss or step. Compiled code has no lines to stop at."""
    names = ("compute_loss", "compute_features", "compute_joint_loss", "train_step")
    functions = [inspect.unwrap(getattr(recipe, name)) for name in names if hasattr(recipe, name)]
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in functions}
    debugger = _Debugger(FileLock(folder / "terminal.lock"))

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code in codes and not debugger.has_quit:
            debugger.turn.acquire()
            debugger.set_trace(frame)

    with torch.compiler.set_stance("force_eager"):
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
            debugger.do_quit("")


class _Debugger(pdb.Pdb):
    """Processes share one terminal, so they take turns. Quitting lets the step go on to its end."""

    def __init__(self, turn: FileLock) -> None:
        super().__init__(nosigint=True)
        self.turn, self.has_quit = turn, False

    def set_continue(self) -> None:
        super().set_continue()
        if not self.breaks:
            self.turn.release(force=True)

    def do_quit(self, _: str) -> bool:
        self.has_quit = True
        self.clear_all_breaks()
        self.set_continue()
        return True

    do_q = do_exit = do_EOF = do_quit  # type: ignore[assignment]
