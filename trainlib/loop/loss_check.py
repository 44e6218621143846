"""Check that a batch's loss is the mean of its parts'. Micro-batches and processes rest on that."""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainlib.data.batches import MicroBatch
from trainlib.data.build import is_stream
from trainlib.data.loader import Fetcher, Loader
from trainlib.data.nests import copy_nest, is_column, leaves, map_nest
from trainlib.distributed.collectives import gather
from trainlib.distributed.fsdp import bind, is_sharded
from trainlib.errors import UserError
from trainlib.internals import BatchNorm
from trainlib.loop.joint import JointLoss
from trainlib.loop.looking import ModelState, remember_attributes, remember_buffers
from trainlib.loop.losses import split_result
from trainlib.loop.samples import join
from trainlib.seeding import keeping_generators, seed_generators

_SAMPLES, _MOST_BATCHES, _DRAWS = 32, 4, 8
_CURES = """
  If it is a mean over tokens or weights, let the recipe's count_items(batch) return their sum.
  If it is a sum, make it a mean.
  If it compares samples with each other, write it as compute_features and compute_joint_loss.
  If it is meant for each micro-batch, put `loss_per_micro_batch = True` in the recipe."""


def check_loss(model: nn.Module, recipe: Any, accelerator: Accelerator) -> str | None:
    """Raise UserError if it is not. Returns None if it is, or else why that cannot be tried.

    It leaves no trace. Call it on all processes, which compute the same: the model may need all.
    """
    if any(getattr(each, "loss_per_micro_batch", False) for each in (recipe.module, model)):
        return "the recipe sets loss_per_micro_batch"
    found, obstacles = ModelState(model, recipe.compute_loss), []
    # Dropout would hide a difference in its noise, and eval mode would hide a term for training.
    for training in (False, True):
        losses = None
        try:
            with ExitStack() as undo:
                undo.callback(found.restore)
                undo.enter_context(keeping_generators(accelerator.device))
                trial = _Trial(model, accelerator, recipe.compute_loss, recipe.count_items)
                trial.set_up(training, undo)
                losses = trial.find_difference(recipe.loader)
        except Exception as error:  # A loss may need what a hook has yet to set, or train mode.
            obstacles.append(f"{type(error).__name__}: {error}")
        if losses:
            raise UserError(
                "A batch's loss or its gradient is not the mean of its parts' (the loss is "
                f"{losses[0]:.5g} whole and {losses[1]:.5g} in parts), so micro-batches and "
                f"processes would train another objective.{_CURES}"
            )
    return obstacles[-1] if len(obstacles) == 2 else None


@dataclass
class _Trial:
    model: nn.Module
    accelerator: Accelerator
    compute_loss: Callable[..., Any]
    count_items: Callable[[Any], Any] | None

    def set_up(self, training: bool, undo: ExitStack) -> None:
        model, device = self.model, self.accelerator.device
        undo.callback(remember_attributes(model))
        was_training = model.training
        for module in model.modules():
            # Batch statistics couple samples too, but that is the model's known way to train.
            is_off = hasattr(module, "running_mean") or "Drop" in type(module).__name__
            module.training = training and (module.training or not was_training) and not is_off
            if isinstance(module, BatchNorm) and module.running_mean is None:
                module.running_mean = torch.zeros(module.num_features, device=device)
                module.running_var = module.running_mean + 1
        # A new model's loss can be the same for any input, so the gradient is compared too. That of
        # the last few parameters costs little.
        trained = [] if is_sharded(model) else [p for p in model.parameters() if p.requires_grad]
        self._watched = trained[-4:]
        for parameter in trained[:-4]:
            undo.callback(parameter.requires_grad_(False).requires_grad_)
        undo.enter_context(torch.set_grad_enabled(bool(trained)))
        self._resets = remember_attributes(model), remember_buffers(model)
        is_precise = all(p.is_cpu and p.itemsize >= 4 for p in model.parameters())
        self._rounding = 1e-4 if is_precise and not self.accelerator.native_amp else 1e-2

    def find_difference(self, loader: Loader) -> tuple[float, float] | None:
        """A batch's loss whole and in parts, if those differ by more than rounding and noise."""
        size = min(max(loader.sampler.micro_batch_size, 2), _SAMPLES)
        count = size * min(_SAMPLES // size, _MOST_BATCHES)
        dataset = None if is_stream(loader.dataset) else loader.dataset
        if dataset is None:  # Reading it would move it on.
            samples = list(islice(deepcopy(loader.dataset), count))
        else:
            samples = Random(0).sample(range(loader.sampler.size), min(count, loader.sampler.size))
        fetcher = Fetcher(dataset, loader.collate_fn, self.accelerator.device, None)
        batches = [samples[start : start + size] for start in range(0, len(samples) - 1, size)]
        return next(filter(None, (self._compare(fetcher, batch) for batch in batches)), None)

    def _compare(self, fetcher: Fetcher, samples: list[Any]) -> tuple[float, float] | None:
        def fetch(samples: list[Any], seed: int) -> MicroBatch:
            data, held = fetcher[samples, seed, {}]
            return MicroBatch(data, held, 0)

        at = max(len(samples) // 3, 1)  # Halves can agree by symmetry.
        wholes, means = [], []
        for seed in range(_DRAWS):
            whole = fetch(samples, seed)
            parts = _cut(whole) or [fetch(samples[:at], seed), fetch(samples[at:], seed)]
            if not whole.count(self.count_items):
                return None
            wholes.append(self._measure([whole], seed))
            means.append(self._measure(parts, seed))
            if not gather(self._differ(torch.stack(wholes), torch.stack(means)))[0]:
                return None
        return float(wholes[0][0]), float(means[0][0])

    def _differ(self, wholes: Tensor, means: Tensor) -> bool:
        """Each has a row for each draw: the loss, and then values of its gradient."""
        for part, rounding in ((slice(1), self._rounding), (slice(1, None), 10 * self._rounding)):
            gaps = (wholes - means)[:, part]
            noise = (gaps - gaps.mean(0)).norm() / max(len(gaps) - 1, 1) ** 0.5
            if gaps.mean(0).norm() > rounding * wholes[0, part].norm() + 3 * noise + 1e-6:
                return True
        return False

    def _measure(self, parts: list[MicroBatch], seed: int) -> Tensor:
        """The loss that a step makes of these parts, followed by some values of its gradient."""
        seed_generators(seed, self.accelerator.device)
        if isinstance(joint := self.compute_loss, JointLoss):  # Only its features are cut.
            features = join([self._run(joint.features, part) for part in parts if part.samples])
            with self.accelerator.autocast():
                return self._with_gradient(bind(joint.loss, self.model)(features))
        counted = [(part, items) for part in parts if (items := part.count(self.count_items))]
        figures = [self._with_gradient(self._run(self.compute_loss, p)) * n for p, n in counted]
        return torch.stack(figures).sum(0) / sum(items for _, items in counted)

    def _run(self, function: Callable[..., Any], part: MicroBatch) -> Any:
        for reset in self._resets:
            reset()
        data = copy_nest(part.data_on(self.accelerator.device))  # The loss may change its batch.
        with self.accelerator.autocast():
            return bind(function, self.model)(data)

    def _with_gradient(self, result: Any) -> Tensor:
        loss, values = split_result(result)[0], []
        if loss.requires_grad and self._watched:
            gradients = torch.autograd.grad(loss, self._watched, materialize_grads=True)
            values = [each.to_dense().flatten()[:: each.numel() // 4096 + 1] for each in gradients]
        return torch.cat([each.detach().cpu().real.double() for each in (loss[None], *values)])


def _cut(whole: MicroBatch) -> list[MicroBatch]:
    """By its first dimension, if that is plainly the samples'. The parts then have its draws."""
    columns = filter(is_column, leaves(whole.data))
    shapes = [getattr(column, "shape", (len(column),)) for column in columns]
    if not shapes or any(shape[0] != whole.samples or shape[:1] == shape[1:2] for shape in shapes):
        return []

    def take(start: int, stop: int) -> MicroBatch:
        data = map_nest(lambda leaf: leaf[start:stop] if is_column(leaf) else leaf, whole.data)
        return MicroBatch(data, stop - start, 0)

    at = max(whole.samples // 3, 1)
    return [take(0, at), take(at, whole.samples)]
