"""An exponential moving average of a model's weights."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from trainlib.distributed.fsdp import is_shard, local_tensor, shard_like
from trainlib.distributed.unwrapping import address, plain_name, plain_state_dict, unwrap
from trainlib.errors import UserError
from trainlib.internals import spectral_norms

_POWER_ITERATIONS = 100


class ModelEma:
    """An exponential moving average of a model's trained weights. The initial ones have no part.

    It covers the parameters and the `running_*` statistics of norm layers. Spectral norms are
    worked out anew for the averaged weights, and other buffers are the model's own. There is no
    second model: inside `with ema.applied():`, the model itself holds the average.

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
        tracked = [
            name
            for name, tensor in (*self.model.named_parameters(), *statistics)
            if tensor.is_floating_point() or tensor.is_complex()
        ]
        self._names = [plain_name(name) for name in tracked]
        paths = [name.rpartition(".") for name in tracked]
        self._homes = [(self.model.get_submodule(owner), leaf) for owner, _, leaf in paths]
        self.reset()

    def _live(self) -> list[Tensor]:
        return [getattr(module, leaf) for module, leaf in self._homes]

    def reset(self) -> None:
        """Start the average again. Until the next update, it is the model's present weights."""
        self._average = [_precise_copy(tensor) for tensor in self._live()]
        self._decay_product = 1.0  # decay ** updates, unless a resume has changed the decay.

    @torch.no_grad()
    def update(self) -> None:
        """Call it after each step. Update t has the weight `(1 - decay) / (1 - decay**t)`."""
        live = []
        for index, tensor in enumerate(self._live()):
            if tensor.shape != self._average[index].shape:  # A buffer that took its shape late.
                self._average[index] = _precise_copy(tensor)
            live.append(local_tensor(tensor.to(self._average[index].dtype)))
        self._decay_product *= self.decay
        share = (1 - self.decay) / (1 - self._decay_product)
        get_ema_multi_avg_fn(1 - share)([*map(local_tensor, self._average)], live, None)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model for a `with` block, and then its exact weights back."""
        norms = spectral_norms(self.model)
        vectors = [vector for _, own in norms for vector in own]
        own = [local_tensor(t).detach().to("cpu", copy=True) for t in (*self._live(), *vectors)]
        try:
            _fill(self._live(), self._average)
            for power_iteration, _ in norms:
                for _ in range(_POWER_ITERATIONS):
                    power_iteration()
            yield
        finally:
            _fill([*self._live(), *vectors], own)

    def state_dict(self) -> dict[str, Any]:
        """Return the averaged model's state, under the plain model's own keys."""
        # By address, so that all names of a tied weight follow.
        averages = dict(zip(map(address, self._live()), self._average, strict=True))
        if norms := spectral_norms(self.model):
            with self.applied():
                averages |= {address(v): v.clone() for _, vectors in norms for v in vectors}
        averages.pop(None, None)
        state = plain_state_dict(self.model)
        state = {key: averages.get(address(value), value) for key, value in state.items()}
        state = OrderedDict(state | dict(zip(self._names, self._average, strict=True)))
        # A model would refuse another key. torch.save keeps this, and so do our checkpoints.
        vars(state)["notes"] = {"decay_product": self._decay_product}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved average.

        Args:
            state: What `state_dict` returned. Bare weights count as an average of many updates.
        """
        notes = getattr(state, "notes", state.get("#notes", {}))
        self._decay_product = notes.get("decay_product", 0.0)
        for name, average in zip(self._names, self._average, strict=True):
            if not is_shard(average) and average.shape != state[name].shape:
                average.resize_(state[name].shape)
            average.copy_(shard_like(state[name], average))


def _precise_copy(tensor: Tensor) -> Tensor:
    """Half precision would round small updates away."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


@torch.no_grad()
def _fill(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        local_tensor(tensor).copy_(local_tensor(value))
