"""Helpers only, and no config. Stop it at any time and run it again: it resumes."""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import trainlib as tl

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/minimal")
accelerator = tl.build_accelerator()
tl.seed_everything(0)

points = torch.randn(2000, 2)
dataset = TensorDataset(points, (points.norm(dim=1) > 1.2).long())
model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


loader = tl.build_loader(dataset, accelerator, batch_size=50)
progress = tl.Progress(loader.steps_per_epoch, epochs=10)
optimizer = tl.build_optimizer(model.to(accelerator.device), type="AdamW", lr=1e-2)
scheduler = tl.build_scheduler(optimizer, type="cosine", total_steps=progress.total_steps)
prepared = tl.prepare_model(model, compute_loss, accelerator)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "progress": progress}
if checkpoint := tl.find_checkpoint(folder):
    tl.load_state(checkpoint, state, accelerator=accelerator)

while not progress.done:
    means = tl.train_one_epoch(
        prepared, loader, optimizer, accelerator, scheduler=scheduler, progress=progress
    )
    tl.save_state(folder, state, accelerator=accelerator)
    accelerator.print(f"epoch {progress.epoch}: loss {means['loss']:.4f}", flush=True)
accelerator.end_training()
