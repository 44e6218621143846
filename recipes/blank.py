"""A recipe to fill in. As it stands, it fits a curve, so you can change one part at a time.

The keys of the config's `data`, `model`, `loss` and `predict` are the functions' parameters:
`--model.width 128` calls `build_model(width=128)`. For random numbers, use torch.rand, np.random or
random as usual. Afterwards, `trainlib check` tells whether your version still resumes exactly.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset, random_split


def build_data(samples: int = 5000) -> dict[str, Dataset[Any]]:
    """The splits: torch datasets, or those of `datasets`."""
    x = torch.randn(samples, 8)
    train, val = random_split(TensorDataset(x, x.sin().sum(1, keepdim=True)), [0.9, 0.1])
    return {"train": train, "val": val}


def describe(data: dict[str, Dataset[Any]]) -> dict[str, Any]:
    """Optional: facts that are stored with the weights. A function gets them by naming `info`."""
    return {"inputs": len(data["train"][0][0])}


def build_model(info: dict[str, Any], width: int = 64) -> nn.Module:
    return nn.Sequential(nn.Linear(info["inputs"], width), nn.GELU(), nn.Linear(width, 1))


def compute_loss(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    """Means over the batch, for training and validation. "loss" is optimised, and all are logged.

    For a weight that changes over the run, add the parameter `progress`, and use
    `progress.step / progress.total_steps`.
    """
    x, y = batch
    error = model(x) - y
    return {"loss": error.square().mean(), "mae": error.abs().mean()}


def predict(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    """Optional: an entry for each sample, which `--mode predict` writes to a file."""
    return {"y": model(batch[0])[:, 0]}


# Also optional:
#   build_collate(split)               the split's collate function
#   count_items(batch)                 what the means are over, if not samples: mask.sum()
#   compute_metrics(means, outputs)    figures from all of predict's outputs, such as F1
#   compute_features(model, batch) and compute_joint_loss(model, features)
#                                      in place of compute_loss, for in-batch negatives
#   analyze(model, data, folder)       writes figures
#   export(model, folder)              writes the weights in another format
#   on_epoch_before(model, progress)   a hook; so are on_step_after and others
