"""Muon (Jordan et al. 2024) for what torch's lacks: convolution kernels, and fp32."""

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainlib.errors import UserError, name_some


class Muon(Optimizer):
    """It has the settings of torch's, and gives its results. A kernel is (outputs, all else).

    `ns_dtype` is the type in which updates are orthogonalised. Most CPUs multiply in bfloat16 some
    twenty times slower than in float32.
    """

    def __init__(
        self,
        params: Any,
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
        """A frozen one does no harm until it is thawed."""
        for group in self.param_groups:
            named = zip(group.get("param_names", ()), group["params"], strict=False)
            if vectors := [name for name, p in named if p.requires_grad and p.ndim < 2]:
                raise UserError(
                    f"Muon takes only matrices and kernels, and not {name_some(vectors, 3)}. Leave "
                    "those to another optimizer, as in optimizer.rest: {type: AdamW, lr: 3e-3}."
                )

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self._refuse_vectors()
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, self.defaults | group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, settings: dict[str, Any]) -> None:
        state, momentum = self.state[parameter], settings["momentum"]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        average = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
        direction = gradient.lerp(average, momentum) if settings["nesterov"] else average
        update = _orthogonalised(direction.flatten(1), settings)
        rate = settings["lr"] * _scale(*update.shape, rule=settings["adjust_lr_fn"])
        parameter.mul_(1 - settings["lr"] * settings["weight_decay"])
        parameter.add_(update.reshape(parameter.shape), alpha=-rate)


def _orthogonalised(matrix: Tensor, settings: dict[str, Any]) -> Tensor:
    """Each round is X <- aX + (bG + cG^2) X with G = XX^T, which moves singular values toward 1."""
    if matrix.shape[0] > matrix.shape[1]:  # So that G is the smaller of the two squares.
        return _orthogonalised(matrix.T, settings).T
    a, b, c = settings["ns_coefficients"]
    x: Tensor = matrix.to(getattr(torch, settings["ns_dtype"]))
    x = x / x.norm().clamp(min=settings["eps"])
    for _ in range(settings["ns_steps"]):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _scale(rows: int, columns: int, *, rule: str | None) -> float:
    if rule == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    ratio = rows / columns
    return math.sqrt(ratio if rule == "spectral_unclamped" else max(1, ratio))
