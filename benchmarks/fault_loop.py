"""For faults.py: the recipe beside it in a plain torch loop, with a value that the loop carries.

python -m benchmarks.fault_loop FOLDER
"""

import os
import sys

import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import trainlib as tl
from benchmarks.fault_recipe import build_data, build_model, compute_loss

EPOCHS = 12
folder = sys.argv[1]
torch.set_num_threads(1)
torch.manual_seed(0)
data = build_data()
model = trained = build_model()
sampler = None
if "WORLD_SIZE" in os.environ:
    torch.distributed.init_process_group("gloo")
    trained = nn.parallel.DistributedDataParallel(model)
    sampler = DistributedSampler[int](data["train"])
dataloader = DataLoader(data["train"], 32, shuffle=not sampler, sampler=sampler, num_workers=2)
validation = DataLoader(data["val"], 32, num_workers=1)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0)
running = {"loss": 1.0}

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "running": running}
loader = tl.resumable(dataloader, folder=f"{folder}/checkpoints", state=state, every=7)
for _ in range(loader.epoch, EPOCHS):
    model.train()
    for batch in loader:
        print("training", flush=True)
        loss = compute_loss(trained, batch)
        optimizer.zero_grad()
        (loss / running["loss"]).backward()
        optimizer.step()
        running["loss"] = 0.9 * running["loss"] + 0.1 * loss.item()

    model.eval()
    with torch.no_grad():
        total = torch.stack([compute_loss(model, batch) for batch in validation]).sum()
    if sampler:
        torch.distributed.broadcast(total, 0)
    scheduler.step(total)

if os.environ.get("RANK", "0") == "0":
    save_file(model.state_dict(), f"{folder}/model.safetensors")
    print(f"finished at step {loader.step}", flush=True)
