"""Direct preference optimization: a small language model learns to prefer rising digits.

python train.py --recipe examples/dpo.py --loss.supervised true --output_dir runs/sft
python train.py --recipe examples/dpo.py --init_from runs/sft --output_dir runs/dpo
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, logsigmoid
from torch.utils.data import TensorDataset


def build_data(size: int = 2000) -> dict[str, Any]:
    def pairs(count: int) -> TensorDataset:
        rejected = torch.randint(10, (count, 8))
        return TensorDataset(rejected.sort(1).values, rejected)

    return {"train": pairs(size), "val": pairs(size // 10)}


def build_model(width: int = 32) -> nn.Module:
    return nn.Sequential(nn.Embedding(10, width), nn.Tanh(), nn.Linear(width, 10))


def build_frozen(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model)  # It has the weights of init_from.


def log_probability(model: nn.Module, tokens: Tensor) -> Tensor:
    logits = model(tokens[:, :-1]).transpose(1, 2)
    return -cross_entropy(logits, tokens[:, 1:], reduction="none").sum(1)


def compute_loss(
    model: nn.Module, batch: Any, frozen: nn.Module, beta: float = 0.1, supervised: bool = False
) -> dict[str, Tensor]:
    chosen, rejected = (log_probability(model, tokens) for tokens in batch)
    if supervised:
        return {"loss": -chosen.mean()}
    chosen_before, rejected_before = (log_probability(frozen, tokens) for tokens in batch)
    margin = (chosen - chosen_before) - (rejected - rejected_before)
    return {"loss": -logsigmoid(beta * margin).mean(), "preferred": (margin > 0).float().mean()}
