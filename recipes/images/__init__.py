"""Image classification, on a sample of Fashion-MNIST."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.parquet
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset, default_collate

from .models import SmallNet

SAMPLE = Path(__file__).parent / "sample"


def build_data() -> dict[str, TensorDataset]:
    splits = {}
    for split in ("train", "val"):
        rows = datasets.Dataset(pyarrow.parquet.read_table(SAMPLE / f"{split}.parquet"))
        images = torch.from_numpy(np.stack([np.asarray(image) for image in rows["image"]]))
        splits[split] = TensorDataset(images[:, None], torch.tensor(rows["label"][:]))
    return splits


def build_collate(split: str) -> Callable[[list[Any]], tuple[Tensor, Tensor]]:
    def collate(samples: list[Any]) -> tuple[Tensor, Tensor]:
        images, labels = default_collate(samples)
        if split == "train":
            images = torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(-1), images)
        return images / 255, labels

    return collate


def build_model(width: int = 32, dropout: float = 0.0) -> nn.Module:
    model = SmallNet(1, 10, width, dropout)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


def compute_loss(
    model: nn.Module, batch: tuple[Tensor, Tensor], label_smoothing: float = 0.0
) -> dict[str, Tensor]:
    images, labels = batch
    logits = model(images)
    loss = nn.functional.cross_entropy(logits, labels, label_smoothing=label_smoothing)
    return {"loss": loss, "accuracy": (logits.argmax(1) == labels).float().mean()}


def predict(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    confidence, label = model(batch[0]).softmax(1).max(1)
    return {"class": label, "confidence": confidence}
