"""Watch one step, and afterwards look at its samples with the weights from before it.

During the step it only reads, so that the step stays the run's own, bit for bit.
"""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from trainlib.checkpoint.weight_files import write_weights
from trainlib.checkpoint.weights import load_weights
from trainlib.cli.replay.batches import Seen, copy_batch
from trainlib.cli.replay.debugger import stopping_in_the_loss
from trainlib.cli.replay.layers import Layers
from trainlib.cli.replay.nonfinite import NonfiniteWatch, nonfinite_weights
from trainlib.cli.replay.samples import Samples
from trainlib.data.batches import GlobalBatch
from trainlib.data.generated import GeneratedData
from trainlib.data.loader import IndexedLoader
from trainlib.distributed.collectives import on_main
from trainlib.distributed.fsdp import gather_state, is_sharded
from trainlib.distributed.unwrapping import plain_state_dict, unwrap
from trainlib.internals import uncompiled
from trainlib.loop.losses import LossModule
from trainlib.seeding import get_generators, keeping_generators

BEFORE, AFTER = "weights-before.safetensors", "weights-after.safetensors"


@dataclasses.dataclass
class Task:
    """What the training processes of a replay are to do."""

    results: Path  # For the weights.
    checkpoint: str | None
    until: int
    save_at: int | None
    examine: int | None
    pdb: bool
    is_compiled: bool


class Examination:
    def __init__(self, task: Task, recipe: Any, prepared: Any, loader: Any, hooks: Any) -> None:
        self._task, self._recipe, self._progress, self._hooks = task, recipe, recipe.progress, hooks
        self._loss_module = unwrap(prepared, keep_loss=True)
        self._model: nn.Module = hooks.shared["model"] or unwrap(prepared)
        self._accelerator = hooks.shared["accelerator"]
        self.figures: dict[str, float] = {}  # What the step has returned on this process.
        self._indices: GlobalBatch | None = None  # The latest batch, with indices as its data.
        self._seen: dict[int, Seen] = {}  # The micro-batches, by the seed of their forward pass.
        self._layers = Layers(self._model)
        self._nonfinite: NonfiniteWatch | None = None
        self._counters: dict[str, Any] = {}
        self._modes: dict[str, bool] = {}
        self._overflowed: list[str] = []  # What is not finite after the step.
        self._is_watching = False
        if isinstance(loader, IndexedLoader) and not isinstance(loader.dataset, GeneratedData):
            self._follow_indices(loader)
        hooks.on("step:before")(self._before_step)
        hooks.on("forward:before")(self._before_forward)
        hooks.on("backward:before")(self._before_backward)
        hooks.on("backward:after")(self._after_backward)
        hooks.every(1)(self._after_step)

    def _follow_indices(self, loader: IndexedLoader) -> None:
        """Run a twin of the loader beside it, over a dataset whose samples are their indices."""
        numbers = TensorDataset(torch.arange(len(loader.dataset)))
        twin = dataclasses.replace(loader, dataset=numbers, collate_fn=None, num_workers=0)
        global_batches = loader.global_batches

        def with_indices(**where: Any) -> Iterator[GlobalBatch]:
            pairs = zip(twin.global_batches(**where), global_batches(**where), strict=True)
            for self._indices, batch in pairs:
                yield batch

        vars(loader)["global_batches"] = with_indices

    def _before_step(self, batch: GlobalBatch, accelerator: Any) -> None:
        if self._progress.step + 1 != self._task.examine:
            return
        self._accelerator, device = accelerator, accelerator.device
        self._counters = self._progress.counters()
        self._modes = {name: module.training for name, module in self._model.named_modules()}
        self._save_weights(BEFORE)
        for place, micro in enumerate(batch.micro_batches):
            if not micro.samples:
                continue
            indices = None
            if self._indices is not None:
                indices = self._indices.micro_batches[place].data[0].tolist()
            with keeping_generators(device):
                batch.reseed("forward", device, micro)
                key = place if batch.seed is None else torch.initial_seed()
                data, generators = copy_batch(micro.data), get_generators(device)
            self._seen[key] = Seen(micro.number, micro.samples, indices, data, generators)

    def _note_data(self, data: Any) -> None:
        """Hooks and the script may change a micro-batch on its way to the loss. Its seed tells
        which one this is. A closure's later passes are left out.
        """
        seen = self._seen.get(torch.initial_seed())
        if seen is not None and not seen.has_run:
            seen.data = copy_batch(data)
            seen.generators = get_generators(self._accelerator.device)

    def _before_forward(self, batch: Any) -> None:
        if self._is_watching:
            self._note_data(batch)

    def _before_backward(self, loss: torch.Tensor) -> None:
        if self._is_watching and (seen := self._seen.get(torch.initial_seed())):
            seen.has_run = True
        if self._is_watching and self._nonfinite is not None:
            self._nonfinite.note_loss(loss)

    def _after_backward(self) -> None:
        if self._is_watching:
            self._layers.note_gradients()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the step function. A compiled model gets no hooks: they could change its graph."""
        with ExitStack() as stack:
            stack.enter_context(self._layers.measuring())
            has_compiled_parts = any(uncompiled(m) is not None for m in self._model.modules())
            if not self._task.is_compiled and not has_compiled_parts:
                self._nonfinite = NonfiniteWatch(self._model)
                stack.enter_context(self._nonfinite.attached())
            if isinstance(self._loss_module, LossModule):
                note = self._loss_module.register_forward_pre_hook
                stack.enter_context(note(lambda _, inputs: self._note_data(inputs[0])))
            if self._task.pdb:
                stack.enter_context(
                    stopping_in_the_loss(self._recipe, self._seen, self._task.results.parent)
                )
            self._is_watching = True
            try:
                yield
            finally:
                self._is_watching = False
        self._overflowed = nonfinite_weights(self._model)
        self._save_weights(AFTER)  # This step may end the run before any job is due.

    def _after_step(self) -> None:
        """As a checkpoint of this step has them: hooks may have changed them since the update."""
        if self._progress.step == self._task.examine:
            self._save_weights(AFTER)

    def _save_weights(self, name: str) -> None:
        state = gather_state(plain_state_dict(self._model))
        facts = {"info": self._recipe.info, "progress": self._progress.counters()}
        on_main(lambda: write_weights(Path(self._task.results, name), state, facts))

    def conclude(self) -> dict[str, Any]:
        """The findings. It needs no other process, since those may have failed."""
        if not self._counters:
            return {}
        model, seen = self._model_as_before(), list(self._seen.values())
        layers = self._layers.rows()
        is_finite = all(map(math.isfinite, self.figures.values())) and not self._overflowed
        samples = Samples(model, self._recipe, self._accelerator, with_gradients=not is_finite)
        nonfinite = self._nonfinite
        with torch.compiler.set_stance("force_eager"):
            if not is_finite and not (nonfinite and nonfinite.has_seen_modules):
                nonfinite = NonfiniteWatch(model)
                samples.run_again(seen, nonfinite)
            parts = [samples.look_at(each) for each in seen]
        return {
            "figures": self.figures,
            "is_finite": is_finite,
            "faults": nonfinite.faults if nonfinite else {},
            "overflowed": self._overflowed,
            "layers": layers,
            "micro_batches": parts,
        }

    def _model_as_before(self) -> nn.Module:
        model = self._model
        if is_sharded(model):  # Its forward pass would wait for the other processes.
            model = self._recipe.build_model(whole=True).to(self._accelerator.device)
        load_weights(model, Path(self._task.results, BEFORE))
        for name, module in model.named_modules():
            module.training = self._modes.get(name, module.training)
        vars(self._progress).update(self._counters)
        return model
