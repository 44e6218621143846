"""Check that a batch's loss is the mean of its parts'. Micro-batches and processes rest on that."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import islice
from random import Random
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainlib.data.batches import MicroBatch
from trainlib.data.fetching import Fetcher, Task, fetch_all, is_stream
from trainlib.data.loader import Loader
from trainlib.data.nested import copy_nest, is_column, leaves, map_nest
from trainlib.distributed.collectives import gather
from trainlib.distributed.fsdp import bind, is_sharded
from trainlib.distributed.precision import InFp32
from trainlib.errors import UserError
from trainlib.loop.buffers import remember_buffers
from trainlib.loop.joint_loss import JointLoss
from trainlib.loop.losses import split_result
from trainlib.loop.model_state import ModelState
from trainlib.loop.outputs import join
from trainlib.recipe.attributes import remember
from trainlib.seeding import CPU, keeping_generators, seed_generators

_SAMPLES, _MOST_BATCHES, _MOST_DRAWS, _MOST_BYTES = 32, 4, 32, 2**20
_CURES = """
  If it is a mean over tokens or weights, let the recipe's count_items(batch) return their sum.
  If it is a sum, make it a mean.
  If it compares samples with each other, write it as compute_features and compute_joint_loss.
  If it is meant so, as with mixup, put `loss_per_micro_batch = True` in the recipe."""


def check_loss(
    model: nn.Module, recipe: Any, accelerator: Accelerator, items: Iterable[Any] = ()
) -> str | None:
    """Raise UserError if it is not. Returns None if it is, or else why that cannot be tried.

    The model and the recipe's globals are put back afterwards. Call it on all processes, which
    compute the same: the model may need them all. For a stream, it tries these `items`.
    """
    if any(getattr(each, "loss_per_micro_batch", False) for each in (recipe.module, model)):
        return "the recipe sets loss_per_micro_batch"
    obstacles = []
    # Dropout would hide a difference in its noise, and eval mode would hide a term for training.
    for training in (False, True):
        trial, losses = _Trial(model, recipe, accelerator), None
        try:
            with ModelState(model, recipe.compute_loss) as undo:
                undo.callback(undo.restore)
                trial.set_up(training, undo)
                losses = trial.find_difference(recipe.loader, items)
            obstacles += ["its own noise could hide a difference"] if trial.was_noisy else []
        except Exception as error:  # A loss may need what a hook has yet to set, or train mode.
            obstacles.append(f"{type(error).__name__}: {error}")
        if losses:
            raise UserError(
                "A batch's loss or its gradient is not the mean of its parts' (the loss is "
                f"{losses[0]:.5g} whole and {losses[1]:.5g} in parts), so micro-batches and "
                f"processes would train another objective.{_CURES}"
            )
    return obstacles[-1] if len(obstacles) == 2 else None


class _WithoutBatchStatistics(TorchFunctionMode):
    """They couple samples too, but that is a model's known way to train."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm:
            x, mean, variance = args
            if mean is None:
                mean, variance = x.new_zeros(x.size(1)), x.new_ones(x.size(1))
            args, kwargs = (x, mean, variance), kwargs | {"training": False}
        return func(*args, **(kwargs or {}))


@dataclass
class _Trial:
    model: nn.Module
    recipe: Any
    accelerator: Accelerator
    was_noisy: bool = False

    def set_up(self, training: bool, undo: ExitStack) -> None:
        model = self.model
        self._roots = {"model": model, "recipe": vars(self.recipe.module)}
        undo.callback(remember(self._roots, _MOST_BYTES))
        undo.enter_context(keeping_generators(self.accelerator.device))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        was_training = model.training
        for module in model.modules():
            is_off = hasattr(module, "running_mean") or "Drop" in type(module).__name__
            module.training = training and (module.training or not was_training) and not is_off
        # A new model's loss can be the same for any input, so the gradient is compared too. That of
        # the last few parameters costs little.
        has_halves = any(p.itemsize < 4 for p in model.parameters())  # `InFp32` misses a backward.
        trained = [p for p in model.parameters() if p.requires_grad]
        trained = [] if is_sharded(model) or has_halves else trained
        self._watched = trained[-4:]
        for parameter in trained[:-4]:
            undo.callback(parameter.requires_grad_(False).requires_grad_)
        undo.enter_context(torch.set_grad_enabled(bool(trained)))
        self._resets: list[Callable[[], None]] = []
        is_precise = all(p.is_cpu for p in model.parameters()) and not has_halves
        self._rounding = 1e-4 if is_precise and not self.accelerator.native_amp else 1e-2

    def find_difference(self, loader: Loader, items: Iterable[Any]) -> tuple[float, float] | None:
        """A batch's loss whole and in parts, if those differ by more than rounding and noise."""
        # A loss may fail on a lone sample, so a part has one only where the run's micro-batches do.
        size = min(loader.sampler.micro_batch_size, _SAMPLES)
        size = 2 if size == 1 else max(size, 5)
        count = size * min(_SAMPLES // size, _MOST_BATCHES)
        dataset = None if is_stream(loader.dataset) else loader.dataset
        if dataset is None:  # The collate function may change them.
            samples = deepcopy(list(islice(items, count)))
        else:
            samples = Random(0).sample(range(loader.sampler.size), min(count, loader.sampler.size))
        self._workers = min(loader.num_workers, 1)  # They are read where the run reads them.
        device = CPU if self._workers else self.accelerator.device
        self._fetcher = Fetcher(dataset, loader.collate_fn, device, None)

        # Some layers set themselves up from their first batch. After that, nothing may learn.
        (first,) = self._fetch([samples[:size]], 0)
        if first.count(self.recipe.count_items):
            self._measure([first], 0)
        for module in self.model.modules():
            getattr(module, "disable_observer", lambda: None)()
        self._resets = [remember(self._roots, _MOST_BYTES), remember_buffers(self.model)]
        if size > 2 and not _cut(first):  # It may have as many features as samples by chance.
            size -= 1
        starts = range(0, max(len(samples) - size + 1, 1), size)  # No short batch after a full one.
        batches = [samples[start : start + size] for start in starts[:_MOST_BATCHES]]
        return next(filter(None, map(self._compare, batches, self._fetch(batches, 0))), None)

    def _fetch(self, batches: list[list[Any]], seed: int) -> list[MicroBatch]:
        tasks: list[Task] = [(samples, seed, {}) for samples in batches]
        fetched = fetch_all(self._fetcher, tasks, self._workers, CPU)
        return [MicroBatch(data, held, 0) for data, held in fetched]

    def _compare(self, samples: list[Any], whole: MicroBatch) -> tuple[float, float] | None:
        if cuts := _cut(whole):
            with suppress(Exception):  # A packed RNN may refuse the whole's padding in a cut.
                return self._compare_parts(samples, whole, cuts)
        return self._compare_parts(samples, whole, [])

    def _compare_parts(
        self, samples: list[Any], whole: MicroBatch, cuts: list[MicroBatch]
    ) -> tuple[float, float] | None:
        """With no `cuts`, each part is collated. It draws again while the two seem to differ."""
        parts = cuts
        wholes, means = [], []
        for draws in range(1, _MOST_DRAWS + 1):
            if not cuts:
                at = _uneven_cut(len(samples))
                whole, *parts = self._fetch([samples, samples[:at], samples[at:]], draws)
            if not whole.count(self.recipe.count_items):
                return None
            wholes.append(self._measure([whole], draws))
            means.append(self._measure(parts, draws))
            errors = 0 if draws < 4 else 6 if draws == _MOST_DRAWS else 1.5
            if not gather(self._differ(torch.stack(wholes), torch.stack(means), errors))[0]:
                self.was_noisy |= draws > 1
                return None
        return float(wholes[0][0]), float(means[0][0])

    def _differ(self, wholes: Tensor, means: Tensor, errors: float) -> bool:
        """By more than that many standard errors. Each has a row for each draw: the loss, and then
        values of its gradient.
        """
        for part, rounding in ((slice(1), self._rounding), (slice(1, None), 10 * self._rounding)):
            gaps, draws = (wholes - means)[:, part], len(wholes)
            error = (gaps - gaps.mean(0)).norm() / max(draws * (draws - 1), 1) ** 0.5
            if gaps.mean(0).norm() > rounding * wholes[0, part].norm() + errors * error + 1e-6:
                return True
        return False

    def _measure(self, parts: list[MicroBatch], seed: int) -> Tensor:
        """The loss that a step makes of these parts, followed by some values of its gradient."""
        seed_generators(seed, self.accelerator.device)
        if isinstance(joint := self.recipe.compute_loss, JointLoss):  # Only its features are cut.
            features = join([self._run(joint.features, part) for part in parts if part.samples])
            with self._precisely():
                return self._with_gradient(bind(joint.loss, self.model)(features))
        counted = [(p, items) for p in parts if (items := p.count(self.recipe.count_items))]
        loss = partial(self._run, self.recipe.compute_loss)
        figures = [self._with_gradient(loss(part)) * items for part, items in counted]
        return torch.stack(figures).sum(0) / sum(items for _, items in counted)

    def _run(self, function: Callable[..., Any], part: MicroBatch) -> Any:
        for reset in self._resets:
            reset()
        data = copy_nest(part.data_on(self.accelerator.device))  # The loss may change its batch.
        with self._precisely(), _WithoutBatchStatistics():
            return bind(function, self.model)(data)

    def _precisely(self) -> Any:
        """In bf16, rounding alone can move a small loss by a tenth. FSDP gathers weights in it."""
        return self.accelerator.autocast() if is_sharded(self.model) else InFp32()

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

    at = _uneven_cut(whole.samples)
    return [take(0, at), take(at, whole.samples)]


def _uneven_cut(samples: int) -> int:
    """Return the first part's size: a third, since halves can agree by symmetry, but 2 or more."""
    return max(samples // 3, 2) if samples > 3 else 1
