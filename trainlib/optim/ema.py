"""An exponential moving average of a model's weights."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from trainlib.distributed.fsdp import local_tensor, shard_like
from trainlib.distributed.gradients import on_gradient
from trainlib.distributed.unwrapping import address, plain_name, plain_state_dict, unwrap
from trainlib.errors import UserError
from trainlib.internals.layers import spectral_norms

_POWER_ITERATIONS = 100


class ModelEma:
    """An exponential moving average of a model's trained weights. The initial ones have no part.

    It covers the parameters and the `running_*` statistics of norm layers. Spectral norms are
    recomputed for the averaged weights. Other buffers are the model's own, and so is a
    frozen parameter until it trains. There is no second model: inside `with ema.applied():`,
    the model itself holds the average.

    Args:
        model: The model, which must be on its device already.
        decay: The share of the average that each update keeps, at least 0 and below 1.
    """

    def __init__(self, model: nn.Module, *, decay: float) -> None:
        if not 0 <= decay < 1:
            raise UserError(f"The EMA decay must be at least 0 and below 1, not {decay}.")
        self.model: nn.Module = unwrap(model)
        self.decay = decay
        # Getters and not tensors, since a module may replace a parameter or a buffer.
        self._getters: dict[str, Callable[[], Tensor]] = {}
        self._average: dict[str, Tensor] = {}
        # The average of a constant is that constant, so these get one at their first gradient.
        self._initially_frozen: set[str] = set()

        # If nothing is trainable, the weights change by other means, so all of them are averaged.
        has_trainable = any(parameter.requires_grad for parameter in self.model.parameters())
        statistics = [(path, b) for path, b in self.model.named_buffers() if "running_" in path]
        for path, tensor in (*self.model.named_parameters(), *statistics):
            if not (tensor.is_floating_point() or tensor.is_complex()):
                continue
            name = plain_name(path)
            module_path, _, attribute = path.rpartition(".")
            self._getters[name] = partial(getattr, self.model.get_submodule(module_path), attribute)
            if has_trainable and isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                self._initially_frozen.add(name)
                on_gradient(tensor, partial(_start_averaging, self._average, name))
        self.reset()

    def reset(self) -> None:
        """Start the average again. Until the next update, it is the model's present weights."""
        for name, get_weight in self._getters.items():
            if name in self._average or name not in self._initially_frozen:
                self._average[name] = _precise_copy(get_weight())
        self._decay_product = 1.0  # decay ** updates, unless a resume has changed the decay.

    @torch.no_grad()
    def update(self) -> None:
        """Add the model's weights to the average. Call it after each step.

        Update t has the weight `(1 - decay) / (1 - decay**t)`.
        """
        for name in self._initially_frozen:  # A gradient that is assigned by hand fires no hook.
            weight = self._getters[name]()
            if weight.grad is not None:
                _start_averaging(self._average, name, weight)
        averages = []
        weights = []
        for name, average in self._average.items():
            weight = self._getters[name]()
            if weight.shape != average.shape:  # A buffer that took its shape late.
                average = self._average[name] = _precise_copy(weight)
            averages.append(local_tensor(average))
            weights.append(local_tensor(weight.to(average.dtype)))
        self._decay_product *= self.decay
        share = (1 - self.decay) / (1 - self._decay_product)
        update_averages = get_ema_multi_avg_fn(1 - share)
        update_averages(averages, weights, None)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model for a `with` block, and then its exact weights back."""
        norms = spectral_norms(self.model)
        norm_vectors = [vector for _, vectors in norms for vector in vectors]
        names = list(self._average)
        weights = self._model_tensors(names)
        backup = [local_tensor(t).detach().to("cpu", copy=True) for t in weights + norm_vectors]
        try:
            _copy_into(weights, self._average.values())
            for (
                power_iteration,
                _,
            ) in norms:  # This fits each norm's vectors to the averaged weight.
                for _ in range(_POWER_ITERATIONS):
                    power_iteration()
            yield
        finally:
            _copy_into(self._model_tensors(names) + norm_vectors, backup)

    def _model_tensors(self, names: Iterable[str]) -> list[Tensor]:
        """Return the tensors that the model holds under these names now."""
        return [self._getters[name]() for name in names]

    def state_dict(self) -> dict[str, Any]:
        """Return the averaged model's state, under the plain model's own keys."""
        # By address, so that each name of a tied weight gets the average.
        by_address = {address(self._getters[name]()): t for name, t in self._average.items()}
        norms = spectral_norms(self.model)
        if norms:
            with self.applied():
                for _, vectors in norms:
                    for vector in vectors:
                        by_address[address(vector)] = vector.clone()
        by_address.pop(None, None)  # None is for whatever has no address.

        state = OrderedDict()
        for key, value in plain_state_dict(self.model).items():
            state[key] = by_address.get(address(value), value)
        state.update(self._average)
        # An attribute, since a model would refuse another key. torch.save keeps it, and
        # trainlib's checkpoints store it under the key "#notes".
        thawed = sorted(self._initially_frozen & self._average.keys())
        vars(state)["notes"] = {"decay_product": self._decay_product, "thawed": thawed}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a saved average.

        Args:
            state: What `state_dict` returned. Bare weights count as an average of many updates.
        """
        metadata = getattr(state, "notes", state.get("#notes", {}))
        self._decay_product = metadata.get("decay_product", 0.0)
        for name, get_weight in self._getters.items():
            if not torch.is_tensor(state[name]):  # A frozen weight, stored as its checksum.
                self._average.pop(name, None)
                continue
            weight = get_weight()
            stored = shard_like(state[name], weight).to(weight.device)
            is_frozen = name in self._initially_frozen and name not in metadata.get("thawed", ())
            if is_frozen and local_tensor(stored).equal(local_tensor(weight)):
                self._average.pop(name, None)
            else:
                # In the weight's memory layout, unless it is a buffer that takes its shape late.
                template = weight if weight.shape == stored.shape else stored
                self._average[name] = _precise_copy(template).copy_(stored)


def _start_averaging(averages: dict[str, Tensor], name: str, weight: Tensor) -> None:
    """Start the average of a thawed weight at its present value, unless it has one already."""
    if name not in averages:
        averages[name] = _precise_copy(weight)


def _precise_copy(tensor: Tensor) -> Tensor:
    """Return a copy in at least fp32, since half precision would round small updates away."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


@torch.no_grad()
def _copy_into(targets: list[Tensor], sources: Iterable[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        local_tensor(target).copy_(local_tensor(source))
