"""An exponential moving average of a model's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from trainlib.distributed.fsdp import local_tensor, shard_like
from trainlib.distributed.unwrapping import address, plain_name, plain_state_dict, unwrap
from trainlib.errors import UserError


class ModelEma:
    """After each `update`, average = decay * average + (1 - decay) * weights.

    It covers the parameters and the `running_*` statistics of norm layers; other buffers are the
    model's own. Make it once the model is on its device. The model itself is not copied:
    `with ema.applied():` lends it the average.
    """

    def __init__(self, model: nn.Module, *, decay: float) -> None:
        if not 0 <= decay < 1:
            raise UserError(f"The EMA decay must be at least 0 and below 1, not {decay}.")
        self.model: nn.Module = unwrap(model)
        self.decay = decay
        statistics = [(n, b) for n, b in self.model.named_buffers() if "running_" in n]
        tracked = [
            (n, t)
            for n, t in (*self.model.named_parameters(), *statistics)
            if t.is_floating_point()
        ]
        self._names = [plain_name(name) for name, _ in tracked]
        paths = [name.rpartition(".") for name, _ in tracked]
        self._homes = [(self.model.get_submodule(owner), leaf) for owner, _, leaf in paths]
        self.reset()

    def _live(self) -> list[Tensor]:
        return [getattr(module, leaf) for module, leaf in self._homes]

    def reset(self) -> None:
        """Start again from the model's weights. Half precision would round small updates away."""
        self._average = [
            t.detach().to(torch.promote_types(t.dtype, torch.float32), copy=True)
            for t in self._live()
        ]

    @torch.no_grad()
    def update(self) -> None:
        live = [t.to(a.dtype) for t, a in zip(self._live(), self._average, strict=True)]
        average_in = get_ema_multi_avg_fn(self.decay)
        average_in([*map(local_tensor, self._average)], [*map(local_tensor, live)], None)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model holds the average. Afterwards it has its own weights again, exactly."""
        own = [local_tensor(tensor).detach().to("cpu", copy=True) for tensor in self._live()]
        self._fill(self._average)
        try:
            yield
        finally:
            self._fill(own)

    @torch.no_grad()
    def _fill(self, values: list[Tensor]) -> None:
        for tensor, value in zip(self._live(), values, strict=True):
            local_tensor(tensor).copy_(local_tensor(value))

    def state_dict(self) -> dict[str, Any]:
        """The averaged model, under the plain model's own keys."""
        # By address, so that all names of a tied weight follow.
        averages = dict(zip(map(address, self._live()), self._average, strict=True))
        state = plain_state_dict(self.model)
        state |= {
            key: averages[at] for key, v in state.items() if (at := address(v)) and at in averages
        }
        return state | dict(zip(self._names, self._average, strict=True))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, average in zip(self._names, self._average, strict=True):
            average.copy_(shard_like(state[name], average))
