"""The recurrent net, and the two codes in which it can report a position."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .arena import Arena
from .leaky import LeakyRNN


class Coordinates(nn.Module):
    """x and y, from -1 to 1 across the arena."""

    centre: Tensor
    width = 2

    def __init__(self, arena: Arena) -> None:
        super().__init__()
        self.register_buffer("centre", torch.tensor((arena.low + arena.high) / 2).float())
        self.radius = arena.size / 2

    def encode(self, positions: Tensor) -> Tensor:
        return (positions - self.centre) / self.radius

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.float() * self.radius + self.centre

    def loss(self, outputs: Tensor, positions: Tensor) -> Tensor:
        return F.mse_loss(outputs, self.encode(positions))


class PlaceCells(nn.Module):
    """A distribution over cells with Gaussian fields, or with differences of two Gaussians."""

    centres: Tensor

    def __init__(self, arena: Arena, count: int, spread: float, surround: float | None) -> None:
        super().__init__()
        self.register_buffer("centres", torch.tensor(arena.sample(count)).float())
        self.width, self.spread, self.surround = count, spread, surround

    def encode(self, positions: Tensor) -> Tensor:
        if positions.is_cuda:  # cdist multiplies matrices, which TF32 would round to 3 digits.
            squares = (positions[..., None, :] - self.centres).square().sum(-1)
        else:
            squares = torch.cdist(positions, self.centres).square()
        nearness = -squares / (2 * self.spread**2)
        rates = nearness.softmax(-1)
        if self.surround is None:
            return rates
        rates = rates - (nearness / self.surround).softmax(-1)
        rates = rates - rates.amin(-1, keepdim=True)
        return rates / rates.sum(-1, keepdim=True)

    def decode(self, outputs: Tensor) -> Tensor:
        """The middle of the three most active cells."""
        return self.centres[outputs.topk(3).indices].mean(-2)

    def loss(self, outputs: Tensor, positions: Tensor) -> Tensor:
        return F.cross_entropy(outputs.flatten(0, 1), self.encode(positions).flatten(0, 1))


class Navigator(nn.Module):
    def __init__(
        self, code: Coordinates | PlaceCells, cell: str | LeakyRNN, units: int, stride: float
    ) -> None:
        """`stride` is the length of a usual move, which the inputs are scaled by."""
        super().__init__()
        self.code, self.gain = code, 0.1 / stride
        self.start = nn.Linear(code.width, units)
        self.readout = nn.Linear(units, code.width)
        self.rnn: nn.RNNBase | LeakyRNN
        if isinstance(cell, LeakyRNN):  # Its inputs have a deviation of 1 along each axis.
            self.rnn, self.gain = cell, (math.pi / 2) ** 0.5 / stride
        elif cell == "rnn":
            self.rnn = nn.RNN(2, units, nonlinearity="relu", bias=False, batch_first=True)
            with torch.no_grad():  # So that at first it remembers, as in Le et al. 2015.
                nn.init.eye_(self.recurrent_weights)
        else:
            self.rnn = (nn.GRU if cell == "gru" else nn.LSTM)(2, units, batch_first=True)

    @property
    def recurrent_weights(self) -> Tensor:
        if isinstance(self.rnn, LeakyRNN):
            return self.rnn.connections()
        return self.rnn.get_parameter("weight_hh_l0")

    def forward(self, start: Tensor, moves: Tensor) -> tuple[Tensor, Tensor]:
        """(B, 2), (B, T, 2) -> the outputs (B, T, code.width), and the rates (B, T, units)."""
        given = self.code.encode(start)
        if isinstance(self.code, PlaceCells):  # As a distribution, it would be too faint.
            given = F.normalize(given - 1 / self.code.width, dim=-1)
        state = self.start(given)[None].float()
        is_lstm = isinstance(self.rnn, nn.LSTM)
        with torch.autocast(moves.device.type, enabled=False):  # Rounding adds up along a walk.
            rates, _ = self.rnn(moves * self.gain, (state.tanh(), state) if is_lstm else state)
        return self.readout(rates), rates
