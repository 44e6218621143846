"""An ordinary Accelerate script that resumes exactly. Stop it at any time, and run it again.

python examples/plain_loop.py [FOLDER]
accelerate launch --multi_gpu --num_processes 2 examples/plain_loop.py [FOLDER]
"""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainlib as tl

folder = sys.argv[1] if len(sys.argv) > 1 else "runs/plain_loop"
accelerator = Accelerator(cpu=not torch.accelerator.is_available())  # Processes on CPUs join too.
set_seed(0)

points = torch.randn(2000, 2)
labels = (points.norm(dim=1) > 1.2).long()
loader = DataLoader(TensorDataset(points, labels), batch_size=25, shuffle=True)
model: nn.Module = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer = accelerator.prepare(model, optimizer)
state = {"model": model, "optimizer": optimizer}
batches = tl.resumable(loader, accelerator, folder=folder, state=state, every=50)

for epoch in range(batches.epoch, 5):
    model.train()
    for inputs, targets in batches:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.cross_entropy(model(inputs), targets))
        optimizer.step()

    model.eval()
    with torch.no_grad():
        logits = model(points.to(accelerator.device)).cpu()
    accelerator.print(f"epoch {epoch + 1}: loss {nn.functional.cross_entropy(logits, labels):.6f}")
accelerator.end_training()
