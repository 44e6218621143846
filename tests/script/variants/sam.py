"""Sharpness-aware minimization: an optimizer that needs a closure for its second pass."""

import torch


class SAM(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.inner = torch.optim.SGD(self.param_groups, lr=lr)

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None
        weights = self.param_groups[0]["params"]
        size = torch.cat([w.grad.flatten() for w in weights]).norm()
        moves = [0.05 * w.grad / size for w in weights]
        for weight, move in zip(weights, moves, strict=True):
            weight.data += move
        with torch.enable_grad():
            closure()
        for weight, move in zip(weights, moves, strict=True):
            weight.data -= move
        self.inner.step()
