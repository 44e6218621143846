"""Muon (Jordan et al. 2024), with what torch's lacks: convolution kernels, and fp32."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from trainlib.errors import UserError, name_some
from trainlib.optim.groups import ParamGroup


class Muon(Optimizer):
    """SGD with momentum whose update is orthogonalised, with the settings and results of torch's.

    A convolution kernel is treated as a matrix of shape (output channels, all other dimensions).
    `ns_dtype` is the type in which updates are orthogonalised. Most CPUs multiply in bfloat16 some
    twenty times slower than in float32.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None = None,
        ns_dtype: Literal["bfloat16", "float32"] = "bfloat16",
    ) -> None:
        if min(lr, weight_decay, momentum) < 0:
            raise ValueError("lr, weight_decay and momentum must not be negative")
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "ns_dtype": ns_dtype,
        }
        super().__init__(params, defaults)
        self._refuse_vectors()

    def _refuse_vectors(self) -> None:
        """Raise if a trainable parameter has fewer than two dimensions. A frozen one may."""
        for group in self.param_groups:
            named = zip(group.get("param_names", ()), group["params"], strict=False)
            vectors = [name for name, p in named if p.requires_grad and p.ndim < 2]
            if vectors:
                raise UserError(
                    f"Muon takes only matrices and kernels, and not {name_some(vectors, 3)}. Leave "
                    "those to another optimizer, as in optimizer.rest: {type: AdamW, lr: 3e-3}."
                )

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Update each parameter that has a gradient, and return the closure's loss."""
        self._refuse_vectors()  # One may have been thawed.
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            # A group that was loaded from a checkpoint of torch's Muon has no "ns_dtype".
            settings = self.defaults | group
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, settings)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, settings: ParamGroup) -> None:
        """Update one parameter and its momentum, with decoupled weight decay."""
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        momentum = settings["momentum"]
        average = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
        direction = gradient.lerp(average, momentum) if settings["nesterov"] else average
        update = _orthogonalise(direction.flatten(1), settings)  # (outputs, all other dimensions)
        lr = settings["lr"] * _lr_scale(*update.shape, rule=settings["adjust_lr_fn"])
        parameter.mul_(1 - settings["lr"] * settings["weight_decay"])
        parameter.add_(update.reshape_as(parameter), alpha=-lr)


def _orthogonalise(matrix: Tensor, settings: ParamGroup) -> Tensor:
    """Return the matrix with its singular values moved toward 1, by Newton-Schulz iteration.

    Each iteration is X <- aX + (bG + cG^2) X, where G = XX^T.
    """
    rows, columns = matrix.shape
    if rows > columns:  # So that G is the smaller of the two possible squares.
        return _orthogonalise(matrix.T, settings).T
    a, b, c = settings["ns_coefficients"]
    x: Tensor = matrix.to(getattr(torch, settings["ns_dtype"]))
    x = x / x.norm().clamp(min=settings["eps"])
    for _ in range(settings["ns_steps"]):
        gram = x @ x.T
        polynomial = gram.addmm(gram, gram, beta=b, alpha=c)
        x = x.addmm(polynomial, x, beta=a)
    return x


def _lr_scale(rows: int, columns: int, *, rule: str | None) -> float:
    """Return the factor on the learning rate for a matrix of this shape, under `adjust_lr_fn`."""
    if rule == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    ratio = rows / columns
    return math.sqrt(ratio if rule == "spectral_unclamped" else max(1, ratio))
