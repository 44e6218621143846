"""An ordinary Accelerate script that takes four helpers. Stop it and run it again: it resumes.

python examples/plain_loop.py [FOLDER]
accelerate launch --multi_gpu --num_processes 2 examples/plain_loop.py [FOLDER]
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainlib import build_optimizer, build_scheduler, load_state, save_state

EPOCHS = 10
folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/plain_loop")
accelerator = Accelerator(
    cpu=not torch.accelerator.is_available(),  # So that processes on CPUs join too.
    dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True),  # Shuffle by the epoch.
)
set_seed(0)

points = torch.randn(2000, 2)
loader = DataLoader(TensorDataset(points, (points.norm(dim=1) > 1.2).long()), 25, shuffle=True)
model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
optimizer = build_optimizer(model, type="AdamW", lr=1e-2, weight_decay=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
scheduler = build_scheduler(optimizer, type="cosine", total_steps=EPOCHS * len(loader))

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
epochs_done = 0
if folder.exists():
    epochs_done = load_state(folder, state, accelerator=accelerator)["epochs"]

for epoch in range(epochs_done, EPOCHS):
    loader.set_epoch(epoch)
    losses = []
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        losses.append(loss.detach())
    save_state(folder, state, accelerator=accelerator, extra={"epochs": epoch + 1})
    accelerator.print(f"epoch {epoch + 1}: loss {torch.stack(losses).mean():.4f}", flush=True)
accelerator.end_training()
