"""Steps on Fashion-MNIST with crop and flip, on one net: ours, and the usual script."""

from pathlib import Path
from typing import Any

import datasets
import torch
from torch import nn
from torch.utils.data import DataLoader

import trainlib as tl
from recipes import images

from .mlp import lightning_fit
from .trials import ROOT, Clock, peer, train_py

BATCH, WARMUP, STEPS = 128, 5, 40


def write_data(file: Path) -> None:
    """The bundled sample three times over, so that the timed steps lie within one epoch."""
    datasets.disable_progress_bars()
    sample = datasets.Dataset.from_parquet(str(next(ROOT.glob("recipes/images/sample/train*"))))
    datasets.concatenate_datasets([sample] * 3).to_parquet(file)


def trainlib(file: Path, options: str = "") -> None:
    clock = Clock(WARMUP, STEPS)
    train_py(
        f"--data.path {file} --data.shift 2 --data.flip true --train.batch_size {BATCH} {options}",
        **{name: value for name, value in vars(images).items() if not name.startswith("_")},
        on_step_before=lambda: clock(),
    )


def bare() -> None:
    """The same step by hand, on one batch, with plain DDP: what the machine allows."""
    accelerator, clock = tl.build_accelerator(), Clock(WARMUP, STEPS)
    model: Any = images.models.small_net(1, 10, [28, 28], 32, 0.0).to(accelerator.device)
    x = torch.randn(BATCH // accelerator.num_processes, 1, 28, 28, device=accelerator.device)
    model.to(memory_format=torch.channels_last)
    x, y = x.to(memory_format=torch.channels_last), torch.randint(10, x.shape[:1]).to(x.device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if accelerator.num_processes > 1:
        model = nn.parallel.DistributedDataParallel(model)
    while True:
        clock()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


def _usual(file: Path, workers: int) -> tuple[nn.Module, Any, Any]:
    transforms = peer("torchvision.transforms")
    augment = transforms.Compose(
        [
            transforms.RandomCrop(28, padding=2),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
        ]
    )
    data = datasets.Dataset.from_parquet(str(file)).with_transform(
        lambda rows: {"image": [augment(image) for image in rows["image"]], "label": rows["label"]}
    )
    model, clock = images.models.small_net(1, 10, [28, 28], 32, 0.0), Clock(WARMUP, STEPS)

    def loss(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        clock()
        return nn.functional.cross_entropy(model(batch["image"]), batch["label"])

    return model, loss, DataLoader(data, BATCH, shuffle=True, num_workers=workers)


def accelerate(file: Path, workers: int) -> None:
    accelerator, (model, loss, loader) = peer("accelerate").Accelerator(), _usual(file, workers)
    _, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(loss(batch))
        optimizer.step()


def lightning(file: Path, workers: int) -> None:
    model, loss, loader = _usual(file, workers)
    lightning_fit(model, loss, lambda: torch.optim.AdamW(model.parameters()), loader, tuned=False)
