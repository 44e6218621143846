"""What train.py does with small.py, as each framework's docs teach it.

python -m benchmarks.speed.scripts accelerate|lightning|trainer SAMPLES

Each trains for 20 epochs and logs to TensorBoard every 50 steps. After each epoch it validates,
saves a checkpoint and keeps the best weights. It imports no more than it needs.
"""

import math
import sys
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .small import build_data, build_model, compute_loss

EPOCHS, BATCH, LOG_EVERY, LR = 20, 128, 50, 1e-3


def accelerate(data: dict[str, Any], net: nn.Module) -> None:
    accelerator = import_module("accelerate").Accelerator(log_with="tensorboard", project_dir="run")
    accelerator.init_trackers("logs")
    model, optimizer, train, val = accelerator.prepare(
        net,
        torch.optim.AdamW(net.parameters(), LR),
        DataLoader(data["train"], BATCH, shuffle=True),
        DataLoader(data["val"], BATCH),
    )
    step, best = 0, math.inf
    for epoch in range(EPOCHS):
        model.train()
        for batch in train:
            loss = compute_loss(model, batch)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % LOG_EVERY == 0:
                accelerator.log({"loss": loss.item()}, step)
        model.eval()
        with torch.no_grad():
            total = sum(compute_loss(model, batch).item() * len(batch[0]) for batch in val)
        val_loss = total / len(data["val"])
        accelerator.log({"val_loss": val_loss}, step)
        print(epoch, val_loss)
        accelerator.save_state("run/last")
        if val_loss < best:
            best = val_loss
            accelerator.save(model.state_dict(), "run/best.pt")
    accelerator.end_training()


def lightning(data: dict[str, Any], net: nn.Module) -> None:
    library = import_module("lightning")

    class Module(library.LightningModule):  # type: ignore[misc,name-defined]
        def training_step(self, batch: list[Tensor]) -> Tensor:
            loss = compute_loss(self.net, batch)
            self.log("loss", loss)
            return loss

        def validation_step(self, batch: list[Tensor]) -> None:
            self.log("val_loss", compute_loss(self.net, batch))

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), LR)

    module = Module()
    module.net = net
    saving = library.pytorch.callbacks.ModelCheckpoint(monitor="val_loss", save_last=True)
    trainer = library.Trainer(max_epochs=EPOCHS, log_every_n_steps=LOG_EVERY, callbacks=[saving])
    train = DataLoader(data["train"], BATCH, shuffle=True)
    trainer.fit(module, train, DataLoader(data["val"], BATCH))


def trainer(data: dict[str, Any], net: nn.Module) -> None:
    library = import_module("transformers")

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = net

        def forward(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
            return {"loss": compute_loss(self.net, [x, labels])}

    def collate(samples: list[Any]) -> dict[str, Tensor]:
        x, labels = torch.utils.data.default_collate(samples)
        return {"x": x, "labels": labels}

    arguments = library.TrainingArguments(
        "run",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        learning_rate=LR,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=LOG_EVERY,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=3,
        metric_for_best_model="loss",
        report_to="tensorboard",
    )
    splits = {"train_dataset": data["train"], "eval_dataset": data["val"]}
    library.Trainer(Model(), arguments, data_collator=collate, **splits).train()


if __name__ == "__main__":
    scripts = {"accelerate": accelerate, "lightning": lightning, "trainer": trainer}
    scripts[sys.argv[1]](build_data(int(sys.argv[2])), build_model())
