"""An exponential moving average of a model's weights."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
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
    worked out anew for the averaged weights. Other buffers are the model's own, and so is a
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
        statistics = [(name, b) for name, b in self.model.named_buffers() if "running_" in name]
        paths = {
            plain_name(name): name.rpartition(".")
            for name, tensor in (*self.model.named_parameters(), *statistics)
            if tensor.is_floating_point() or tensor.is_complex()
        }
        self._homes = {
            name: (self.model.get_submodule(owner), leaf)
            for name, (owner, _, leaf) in paths.items()
        }
        self._average: dict[str, Tensor] = {}
        self._frozen = set[str]()  # The average of a constant is that constant.
        if any(parameter.requires_grad for parameter in self.model.parameters()):
            for name, parameter in self.model.named_parameters():
                if plain_name(name) in paths and not parameter.requires_grad:
                    self._frozen.add(plain_name(name))
                    on_gradient(parameter, partial(_begin, self._average, plain_name(name)))
        self.reset()

    def _live(self, names: Iterable[str]) -> list[Tensor]:
        return [getattr(*self._homes[name]) for name in names]

    def reset(self) -> None:
        """Start the average again. Until the next update, it is the model's present weights."""
        for name, home in self._homes.items():
            if name in self._average or name not in self._frozen:
                self._average[name] = _precise_copy(getattr(*home))
        self._decay_product = 1.0  # decay ** updates, unless a resume has changed the decay.

    @torch.no_grad()
    def update(self) -> None:
        """Call it after each step. Update t has the weight `(1 - decay) / (1 - decay**t)`."""
        live, average = [], self._average
        for name in self._frozen:  # A gradient that is assigned by hand fires no hook.
            if (weight := getattr(*self._homes[name])).grad is not None:
                _begin(average, name, weight)
        for name, tensor in zip(average, self._live(average), strict=True):
            if tensor.shape != average[name].shape:  # A buffer that took its shape late.
                average[name] = _precise_copy(tensor)
            live.append(local_tensor(tensor.to(average[name].dtype)))
        self._decay_product *= self.decay
        share = (1 - self.decay) / (1 - self._decay_product)
        get_ema_multi_avg_fn(1 - share)([*map(local_tensor, average.values())], live, None)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model for a `with` block, and then its exact weights back."""
        norms = spectral_norms(self.model)
        vectors = [vector for _, own in norms for vector in own]
        names = list(self._average)
        own = [local_tensor(t).detach().to("cpu", copy=True) for t in self._live(names) + vectors]
        try:
            _fill(self._live(names), self._average.values())
            for power_iteration, _ in norms:
                for _ in range(_POWER_ITERATIONS):
                    power_iteration()
            yield
        finally:
            _fill(self._live(names) + vectors, own)

    def state_dict(self) -> dict[str, Any]:
        """Return the averaged model's state, under the plain model's own keys."""
        # By address, so that all names of a tied weight follow.
        averages = {address(getattr(*self._homes[k])): v for k, v in self._average.items()}
        if norms := spectral_norms(self.model):
            with self.applied():
                averages |= {address(v): v.clone() for _, vectors in norms for v in vectors}
        averages.pop(None, None)
        state = plain_state_dict(self.model)
        state = {key: averages.get(address(value), value) for key, value in state.items()}
        state = OrderedDict(state | self._average)
        # A model would refuse another key. torch.save keeps this, and so do our checkpoints.
        thawed = sorted(self._frozen & self._average.keys())
        vars(state)["notes"] = {"decay_product": self._decay_product, "thawed": thawed}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved average.

        Args:
            state: What `state_dict` returned. Bare weights count as an average of many updates.
        """
        notes = getattr(state, "notes", state.get("#notes", {}))
        self._decay_product = notes.get("decay_product", 0.0)
        for name, live in zip(self._homes, self._live(self._homes), strict=True):
            stored = shard_like(state[name], live).to(live.device)
            is_frozen = name in self._frozen and name not in notes.get("thawed", ())
            if is_frozen and local_tensor(stored).equal(local_tensor(live)):
                self._average.pop(name, None)
            else:  # In the weight's own layout, unless that is a buffer that takes its shape late.
                self._average[name] = _precise_copy(live if live.shape == stored.shape else stored)
                self._average[name].copy_(stored)


def _begin(average: dict[str, Tensor], name: str, weight: Tensor) -> None:
    if name not in average:
        average[name] = _precise_copy(weight)


def _precise_copy(tensor: Tensor) -> Tensor:
    """Half precision would round small updates away."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


@torch.no_grad()
def _fill(tensors: list[Tensor], values: Iterable[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        local_tensor(tensor).copy_(local_tensor(value))
