"""Segmentation with a streamed mIoU. It needs torchmetrics. See docs/metrics.md.

accelerate launch train.py --recipe examples/segmentation.py --eval.metric miou --eval.goal max
"""

from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torchmetrics.classification import MulticlassJaccardIndex

import trainlib as tl

CLASSES = ("background", "disc", "square")
IOU = MulticlassJaccardIndex(len(CLASSES), average="none")


def draw_scenes(count: int, size: int) -> dict[str, Tensor]:
    """A striped disc and a plain square, in noise."""
    line = torch.linspace(0, 1, size)
    places = torch.stack(torch.meshgrid(line, line, indexing="ij"))  # (2, H, W)
    masks = torch.zeros(count, size, size, dtype=torch.long)
    for label, norm in ((1, 2), (2, torch.inf)):
        centres, radii = torch.rand(count, 2, 1, 1), 0.1 + 0.1 * torch.rand(count, 1, 1)
        masks[torch.linalg.vector_norm(places - centres, norm, dim=1) < radii] = label
    is_stripe = torch.arange(size) % 2 == 0
    images = ((masks == 2) | (masks == 1) & is_stripe)[:, None]  # (B, 1, H, W)
    return {"image": images + 0.3 * torch.randn(images.shape), "mask": masks}


def build_data(size: int = 24, batches: int = 50) -> dict[str, tl.GeneratedData]:
    draw = partial(draw_scenes, size=size)
    return {
        "train": tl.GeneratedData(draw, batches=batches),
        "val": tl.GeneratedData(draw, samples=250),
    }


def build_model(width: int = 12) -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(1, width, 3, padding=1)]
    for step in (1, 2, 4):
        layers += [nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 3, 1, step, step)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Conv2d(width, len(CLASSES), 1))


def compute_loss(model: nn.Module, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    logits = model(batch["image"])  # (B, classes, H, W)
    return {"loss": nn.functional.cross_entropy(logits, batch["mask"]), "mask": logits.argmax(1)}


def on_eval_before(accelerator: Accelerator) -> None:
    IOU.to(accelerator.device).reset()


def on_eval_step_after(batch: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
    IOU.update(outputs["mask"], batch["mask"])


def on_eval_after(metrics: dict[str, Any]) -> None:
    by_class = IOU.compute()  # It sums over the processes.
    metrics["miou"] = by_class.mean()
    metrics.update({f"iou/{name}": iou for name, iou in zip(CLASSES, by_class, strict=True)})
