"""Let one sample go through a model alone, as it went through it within its batch."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch import Tensor, nn

from trainlib.internals import BatchNorm

_DROPOUTS = ("Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "DropPath", "StochasticDepth")


class BatchContext:
    """A pass over the whole batch records BatchNorm's statistics and dropout's masks.

    Passes over single samples then use those. The statistics leave out the samples that are not
    finite, so that such a sample does not spoil its neighbours.
    """

    def __init__(self, model: nn.Module, samples: int) -> None:
        self._model, self._samples = model, samples
        self._recorded: defaultdict[nn.Module, list[Tensor]] = defaultdict(list)  # For each call.
        self._calls = Counter[nn.Module]()
        self._row: int | None = None
        self.overflowing: set[int] = set()  # The rows that would have spoilt the statistics.

    @contextmanager
    def running(self, row: int | None) -> Iterator[None]:
        """Around the pass of the sample in that row, or with None, of the whole batch."""
        self._row = row
        self._calls.clear()
        with ExitStack() as stack:
            for module in self._model.modules():
                if module.training and isinstance(module, BatchNorm):
                    for name in ("training", "running_mean", "running_var"):
                        stack.callback(setattr, module, name, getattr(module, name))
                    module.training = False
                    stack.enter_context(module.register_forward_pre_hook(self._set_statistics))
                elif module.training and type(module).__name__ in _DROPOUTS:
                    drop = partial(self._drop, module, module.forward)
                    stack.enter_context(patch.object(module, "forward", drop))
            yield

    def _recall(self, module: nn.Module, make: Callable[[], Tensor]) -> Tensor:
        recorded, call = self._recorded[module], self._calls[module]
        self._calls[module] += 1
        if self._row is None:
            recorded.append(make())
        return recorded[call] if call < len(recorded) else make()

    def _set_statistics(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        def measure() -> Tensor:
            values = inputs[0].detach().to(torch.promote_types(inputs[0].dtype, torch.float32))
            is_sound = values.square().flatten(1).sum(1).isfinite()
            if is_sound.any():
                if self._row is None and len(values) == self._samples:
                    self.overflowing.update((~is_sound).nonzero().flatten().tolist())
                values = values[is_sound]
            channels = values.transpose(0, 1).flatten(1)  # (B, C, ...) -> (C, all the rest)
            return torch.stack([channels.mean(1), channels.var(1, correction=0)])

        module.running_mean, module.running_var = self._recall(module, measure)

    def _drop(self, module: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        mask = self._recall(module, lambda: forward(torch.ones_like(x)))
        if self._row is not None and mask.ndim and not len(mask) % self._samples:
            mask = mask.chunk(self._samples)[self._row]
        return x * mask if mask.shape == x.shape else x
