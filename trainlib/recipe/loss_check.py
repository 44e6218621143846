"""Check that a batch's loss is the mean of its parts' losses.

Gradient accumulation and several processes both split a batch, and are correct only if it is.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from copy import deepcopy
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
from trainlib.recipe.recipe import Recipe
from trainlib.seeding import CPU, keeping_generators, seed_generators

Losses = tuple[float, float]  # A batch's loss when it is computed whole, and in parts.

_MAX_SAMPLES = 32
_MAX_BATCHES = 4
_MAX_DRAWS = 32  # How many seeds are tried before a difference counts as real.
_MAX_RESTORED_BYTES = 2**20
_FIXES = """
  If it is a mean over tokens or weights, let the recipe's count_items(batch) return their sum.
  If it is a sum, make it a mean.
  If it compares samples with each other, write it as compute_features and compute_joint_loss.
  If it is meant so, as with mixup, put `loss_per_micro_batch = True` in the recipe."""


def check_loss(
    model: nn.Module, recipe: Recipe, accelerator: Accelerator, items: Iterable[Any] = ()
) -> str | None:
    """Raise `UserError` if a batch's loss or gradient is not the mean of its parts'.

    The model and the recipe's globals are restored afterwards. Call it on all processes: they all
    compute the same, but a sharded model needs every one of them.

    Args:
        model: The plain model.
        recipe: A recipe whose training loader has been built.
        accelerator: The `Accelerator` of this process.
        items: For a stream, the samples to try.

    Returns:
        None if the check has passed, or else the reason why it could not be made.
    """
    if any(getattr(each, "loss_per_micro_batch", False) for each in (recipe.module, model)):
        return "the recipe sets loss_per_micro_batch"
    obstacles = []
    # Train mode could hide a difference in its noise, and eval mode could hide a term of the loss.
    for training in (False, True):
        losses = None
        try:
            with ModelState(model, recipe.compute_loss) as undo:
                undo.callback(undo.restore)
                assert recipe.loader
                check = _LossCheck(model, recipe, recipe.loader, accelerator)
                check.prepare_model(training, undo)
                losses = check.find_difference(items)
            if check.was_noisy:
                obstacles.append("its own noise could hide a difference")
        except Exception as error:  # A loss may need what a hook has yet to set, or train mode.
            obstacles.append(f"{type(error).__name__}: {error}")
        if losses:
            raise UserError(
                "A batch's loss or its gradient is not the mean of its parts' (the loss is "
                f"{losses[0]:.5g} whole and {losses[1]:.5g} in parts), so micro-batches and "
                f"processes would train another objective.{_FIXES}"
            )
    return obstacles[-1] if len(obstacles) == 2 else None  # A pass in one mode is enough.


class _WithoutBatchStatistics(TorchFunctionMode):
    """Runs batch norm as in eval mode. It couples samples too, but that is known and accepted."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm:
            x, mean, _ = args
            if mean is None:  # The layer tracks no running statistics.
                args = (x, x.new_zeros(x.size(1)), x.new_ones(x.size(1)))
            kwargs = kwargs | {"training": False}
        return func(*args, **(kwargs or {}))


class _LossCheck:
    """Compares a few batches with their parts, in either train or eval mode.

    Attributes:
        was_noisy: Whether a batch has agreed with its parts only on average over several seeds.
    """

    def __init__(
        self, model: nn.Module, recipe: Recipe, loader: Loader, accelerator: Accelerator
    ) -> None:
        self.model = model
        self.recipe = recipe
        self.loader = loader
        self.accelerator = accelerator
        self.was_noisy = False
        self._roots = {"model": model, "recipe": vars(recipe.module)}
        self._resets: list[Callable[[], None]] = []  # They undo what a forward pass has changed.

        # Samples are read where the run reads them: in a worker, or in this process.
        self._workers = min(loader.num_workers, 1)
        dataset = None if is_stream(loader.dataset) else loader.dataset
        device = CPU if self._workers else accelerator.device
        self._fetcher = Fetcher(dataset, loader.collate_fn, device, None)

        has_16_bit_weights = any(p.itemsize < 4 for p in model.parameters())
        on_cpu = all(p.is_cpu for p in model.parameters())
        is_precise = on_cpu and not has_16_bit_weights and not accelerator.native_amp
        self._tolerance = 1e-4 if is_precise else 1e-2

        # A new model's loss can be the same for any input, so gradients are compared too.
        self._trainable = [p for p in model.parameters() if p.requires_grad]
        if is_sharded(model) or has_16_bit_weights:  # `InFp32` does not cover a backward pass.
            self._trainable = []
        self._compared = self._trainable[-4:]  # The gradients of the last few cost little.

    def prepare_model(self, training: bool, undo: ExitStack) -> None:
        """Set the model's mode, and freeze what is not compared. Closing `undo` reverts it all."""
        undo.callback(remember(self._roots, _MAX_RESTORED_BYTES))
        undo.enter_context(keeping_generators(self.accelerator.device))
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        was_training = self.model.training
        for module in self.model.modules():
            is_norm_or_dropout = hasattr(module, "running_mean") or "Drop" in type(module).__name__
            is_kept_in_eval = was_training and not module.training
            module.training = training and not (is_norm_or_dropout or is_kept_in_eval)
        for parameter in self._trainable[:-4]:
            parameter.requires_grad_(False)
            undo.callback(parameter.requires_grad_)
        undo.enter_context(torch.set_grad_enabled(bool(self._compared)))

    def find_difference(self, items: Iterable[Any]) -> Losses | None:
        """Return the losses of the first batch that differs from its parts, if there is one."""
        # A loss may fail on a lone sample, so a part has one only where the run's micro-batches do.
        size = min(self.loader.sampler.micro_batch_size, _MAX_SAMPLES)
        size = 2 if size == 1 else max(size, 5)
        count = size * min(_MAX_SAMPLES // size, _MAX_BATCHES)
        if self._fetcher.dataset is None:
            samples = deepcopy(list(islice(items, count)))  # The collate function may change them.
        else:
            available = self.loader.sampler.size
            samples = Random(0).sample(range(available), min(count, available))

        (first,) = self._fetch([samples[:size]], seed=0)
        self._warm_up(first)
        if size > 2 and not _slice_in_two(first):  # It may have as many features as samples.
            size -= 1
        starts = range(0, max(len(samples) - size + 1, 1), size)  # No short batch after a full one.
        batches = [samples[start : start + size] for start in starts[:_MAX_BATCHES]]
        for batch, whole in zip(batches, self._fetch(batches, seed=0), strict=True):
            losses = self._compare(batch, whole)
            if losses:
                return losses
        return None

    def _warm_up(self, batch: MicroBatch) -> None:
        """Let layers initialise themselves from a first batch, and fix the model in that state."""
        if batch.count(self.recipe.count_items):
            self._measure([batch], seed=0)
        for module in self.model.modules():
            if hasattr(module, "disable_observer"):  # Fake quantization adapts to each batch.
                module.disable_observer()  # type: ignore[operator]
        self._resets = [remember(self._roots, _MAX_RESTORED_BYTES), remember_buffers(self.model)]

    def _fetch(self, batches: list[list[Any]], seed: int) -> list[MicroBatch]:
        """Read and collate each list of indices, or of a stream's samples."""
        tasks: list[Task] = [(samples, seed, {}) for samples in batches]
        fetched = fetch_all(self._fetcher, tasks, self._workers, CPU)
        return [MicroBatch(data, size, 0) for data, size in fetched]

    def _compare(self, samples: list[Any], whole: MicroBatch) -> Losses | None:
        """Compare a batch with its slices, or failing that, with parts that are collated alone."""
        slices = _slice_in_two(whole)
        if slices:
            with suppress(Exception):  # A packed RNN may refuse the whole's padding in a slice.
                return self._compare_over_seeds(lambda seed: [whole, *slices])
        cut = _uneven_cut(len(samples))
        groups = [samples, samples[:cut], samples[cut:]]
        return self._compare_over_seeds(lambda seed: self._fetch(groups, seed))

    def _compare_over_seeds(self, get_batches: Callable[[int], list[MicroBatch]]) -> Losses | None:
        """Return the first seed's losses if a batch differs from its parts beyond random noise.

        Args:
            get_batches: Takes a seed, and returns the whole batch followed by its parts.
        """
        of_whole = []
        of_parts = []
        for draw in range(1, _MAX_DRAWS + 1):
            whole, *parts = get_batches(draw)
            if not whole.count(self.recipe.count_items):
                return None
            of_whole.append(self._measure([whole], seed=draw))
            of_parts.append(self._measure(parts, seed=draw))
            differs = self._differ(torch.stack(of_whole), torch.stack(of_parts))
            if not gather(differs)[0]:  # Process 0 decides, so that all stop at the same draw.
                self.was_noisy |= draw > 1
                return None
        return float(of_whole[0][0]), float(of_parts[0][0])

    def _differ(self, of_whole: Tensor, of_parts: Tensor) -> bool:
        """Return whether the losses or the gradients differ by more than rounding and noise.

        Both arguments have a row from `_measure` for each draw so far.
        """
        draws = len(of_whole)
        if draws < 4:  # Too few to estimate the noise.
            allowed_errors = 0.0
        elif draws < _MAX_DRAWS:  # A difference only leads to another draw.
            allowed_errors = 1.5
        else:  # A difference stops the run.
            allowed_errors = 6
        loss = (slice(1), self._tolerance)
        gradient = (slice(1, None), 10 * self._tolerance)
        for columns, tolerance in (loss, gradient):
            gaps = (of_whole - of_parts)[:, columns]
            mean_gap = gaps.mean(0)
            standard_error = (gaps - mean_gap).norm() / max(draws * (draws - 1), 1) ** 0.5
            rounding = tolerance * of_whole[0, columns].norm()
            if mean_gap.norm() > rounding + allowed_errors * standard_error + 1e-6:
                return True
        return False

    def _measure(self, parts: list[MicroBatch], seed: int) -> Tensor:
        """Return one vector: a step's loss over these parts, and then a sample of its gradient."""
        seed_generators(seed, self.accelerator.device)
        loss_fn = self.recipe.compute_loss
        if isinstance(loss_fn, JointLoss):  # Only its features are computed in parts.
            features = [self._forward(loss_fn.features, part) for part in parts if part.samples]
            joined = join(features)
            with self._full_precision():
                return self._loss_and_gradient(bind(loss_fn.loss, self.model)(joined))
        counts = [part.count(self.recipe.count_items) for part in parts]
        weighted = []
        for part, count in zip(parts, counts, strict=True):
            if count:
                weighted.append(self._loss_and_gradient(self._forward(loss_fn, part)) * count)
        return torch.stack(weighted).sum(0) / sum(counts)

    def _forward(self, function: Callable[..., Any], part: MicroBatch) -> Any:
        """Return `function(model, batch)`, with the model as it was after the warm-up."""
        for reset in self._resets:
            reset()
        data = copy_nest(part.data_on(self.accelerator.device))  # The loss may change its batch.
        with self._full_precision(), _WithoutBatchStatistics():
            return bind(function, self.model)(data)

    def _full_precision(self) -> AbstractContextManager[object]:
        """Return a context that computes in fp32, since bf16 can move a small loss by a tenth.

        A sharded model keeps the run's precision, in which FSDP gathers its weights.
        """
        return self.accelerator.autocast() if is_sharded(self.model) else InFp32()

    def _loss_and_gradient(self, result: Any) -> Tensor:
        """Return the loss in a recipe's result, followed by up to 4096 entries of each gradient."""
        loss = split_result(result)[0]
        values = [loss[None]]
        if loss.requires_grad and self._compared:
            for gradient in torch.autograd.grad(loss, self._compared, materialize_grads=True):
                stride = gradient.numel() // 4096 + 1
                values.append(gradient.to_dense().flatten()[::stride])
        return torch.cat([each.detach().cpu().real.double() for each in values])


def _slice_in_two(whole: MicroBatch) -> list[MicroBatch]:
    """Return two slices of a collated batch, or none if its first dimension may not be samples.

    Unlike parts that are collated alone, slices have the whole's padding and augmentation.
    """
    columns = filter(is_column, leaves(whole.data))
    shapes = [getattr(column, "shape", (len(column),)) for column in columns]
    # Where the first two dimensions are equal, the second may be that of the samples.
    if not shapes or any(shape[0] != whole.samples or shape[:1] == shape[1:2] for shape in shapes):
        return []

    def take(start: int, stop: int) -> MicroBatch:
        data = map_nest(lambda leaf: leaf[start:stop] if is_column(leaf) else leaf, whole.data)
        return MicroBatch(data, stop - start, 0)

    cut = _uneven_cut(whole.samples)
    return [take(0, cut), take(cut, whole.samples)]


def _uneven_cut(samples: int) -> int:
    """Return the first part's size: a third, since halves can agree by symmetry, but 2 or more."""
    return max(samples // 3, 2) if samples > 3 else 1
