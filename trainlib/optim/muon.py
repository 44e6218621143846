"""Muon for convolution kernels too."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class Muon(Optimizer):
    """torch's Muon, which takes only matrices, run on each parameter as (outputs, all else)."""

    def __init__(self, params: Any, **settings: Any) -> None:
        super().__init__(params, torch.optim.Muon([torch.zeros(1, 1)], **settings).defaults)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                self._step_group(group, parameters)
        return loss

    def _step_group(self, group: dict[str, Any], parameters: list[Any]) -> None:
        matrices = [parameter.detach().flatten(1) for parameter in parameters]
        settings = {key: group[key] for key in self.defaults if key != "differentiable"}
        inner = torch.optim.Muon(matrices, **settings)
        flattened: list[tuple[Tensor, Tensor]] = []
        for parameter, matrix in zip(parameters, matrices, strict=True):
            state = self.state[parameter]
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            momentum = state["momentum_buffer"].flatten(1)
            matrix.grad = parameter.grad.flatten(1)
            inner.state[matrix]["momentum_buffer"] = momentum
            flattened += [(parameter, matrix), (state["momentum_buffer"], momentum)]
        inner.step()
        for tensor, matrix in flattened:
            if not tensor.is_contiguous():  # Of a channels-last kernel, `flatten` makes a copy.
                tensor.copy_(matrix.view(tensor.shape))
