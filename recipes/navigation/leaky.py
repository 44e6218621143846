"""A recurrent layer that is closer to a brain's: leaky, noisy, and by choice under Dale's law."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainlib import UserError


class LeakyRNN(nn.Module):
    """x <- (1 - leak) x + leak (W r + U input + b + noise), where the rates r are ReLU(x).

    No unit is connected to itself. Under Dale's law, the first units excite all that they reach,
    and the others inhibit. There is noise only in training. Inputs should have a deviation of 1.
    """

    signs: Tensor

    def __init__(
        self, inputs: int, units: int, leak: float, noise: float, excitatory: float | None
    ) -> None:
        super().__init__()
        self.excitatory_units = None if excitatory is None else round(excitatory * units)
        if not 0 < leak <= 1 or noise < 0:
            raise UserError("model.leak must be above 0 and at most 1, and model.noise at least 0.")
        if self.excitatory_units is not None and not 0 < self.excitatory_units < units:
            raise UserError("model.excitatory must be a share that leaves units of both kinds.")
        self.leak, self.noise = leak, noise
        self.input = nn.Linear(inputs, units)
        weights, signs = torch.randn(units, units) / units**0.5, torch.ones(units)
        if count := self.excitatory_units:  # At first, inhibition just balances excitation.
            signs[count:] = -1
            weights[:, count:] *= count / (units - count)
            weights /= 2
        self.weights = nn.Parameter(weights)
        self.register_buffer("signs", signs, persistent=False)

    def connections(self) -> Tensor:
        """W, with a column for each sending unit."""
        weights = self.weights.abs() * self.signs if self.excitatory_units else self.weights
        return weights - weights.diagonal().diag()

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """As nn.RNN: (B, T, inputs), (1, B, units) -> the rates (B, T, units), and the last x."""
        drives = self.input(inputs)
        if self.training and self.noise:
            drives = drives + self.noise * torch.randn_like(drives)
        connections, x = self.connections().T, state[0]
        rates = [F.relu(x)]
        for drive in drives.unbind(1):
            x = x.lerp(torch.addmm(drive, rates[-1], connections), self.leak)
            rates.append(F.relu(x))
        return torch.stack(rates[1:], 1), x[None]
