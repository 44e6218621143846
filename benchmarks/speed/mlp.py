"""A step of a small MLP, where a trainer's own cost shows most: the floor, trainlib and its peers.

As taught, a peer has a DataLoader, AdamW's defaults and its own logging. Tuned, it has the floor's
batches and fused optimizer, and no logging, progress bar, clipping or checkpoints.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from .trials import Clock, device, peer, train_py

BATCH, SAMPLES, STEPS = 32, 32_000, 2000


class Net(nn.Module):
    def __init__(self, steps: int = STEPS) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
        )
        self.clock = Clock(200, steps)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        self.clock()
        return nn.functional.cross_entropy(self.layers(x), y)


def dataset(samples: int = SAMPLES) -> TensorDataset:
    return TensorDataset(torch.randn(samples, 64), torch.randint(10, (samples,)))


class Batches:
    """Shuffled batches, by indexing the tensors."""

    def __init__(self) -> None:
        self.dataset = dataset()

    def __len__(self) -> int:
        return SAMPLES // BATCH

    def __iter__(self) -> Iterator[list[Tensor]]:
        x, y = self.dataset.tensors
        return ([x[rows], y[rows]] for rows in torch.randperm(SAMPLES).split(BATCH))


def loader(tuned: bool) -> Any:
    return Batches() if tuned else DataLoader(dataset(), BATCH, shuffle=True)


def adamw(model: nn.Module, tuned: bool) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), fused=tuned or None)


def floor() -> None:
    model, batches, on = Net().to(device()), Batches(), device()
    optimizer = adamw(model, True)
    while True:
        for x, y in batches:
            optimizer.zero_grad()
            (model(x, y) if on == "cpu" else model(x.to(on), y.to(on))).backward()
            optimizer.step()


def trainlib(samples: int = SAMPLES, steps: int = STEPS) -> None:
    train_py(
        f"--train.batch_size {BATCH} --train.max_steps 1000000 --checkpoint.every null",
        build_data=lambda: {"train": dataset(samples)},
        build_model=lambda: Net(steps),
        compute_loss=lambda model, batch: model(*batch),
    )


def accelerate(tuned: bool) -> None:
    accelerator = peer("accelerate").Accelerator()
    model = accelerator.prepare(Net())
    optimizer = accelerator.prepare(adamw(model, tuned))
    batches = loader(tuned) if tuned else accelerator.prepare(loader(tuned))
    while True:
        for x, y in batches:
            optimizer.zero_grad()
            accelerator.backward(model(x.to(accelerator.device), y.to(accelerator.device)))
            optimizer.step()


def lightning_fit(
    model: Any, loss: Any, optimizer: Any, batches: Any, *, tuned: bool, **options: Any
) -> None:
    library = peer("lightning")

    class Module(library.LightningModule):  # type: ignore[misc,name-defined]
        def training_step(self, batch: Any) -> Any:
            value = loss(batch)
            if not tuned:
                self.log("loss", value)
            return value

        def configure_optimizers(self) -> Any:
            return optimizer()

    module = Module()
    module.model = model
    trainer = library.Trainer(
        accelerator=device(), devices=1, max_epochs=100, barebones=tuned, **options
    )
    trainer.fit(module, batches)


def lightning(tuned: bool) -> None:
    model = Net()
    lightning_fit(
        model, lambda batch: model(*batch), lambda: adamw(model, tuned), loader(tuned), tuned=tuned
    )


def ignite(tuned: bool) -> None:
    model, on = Net().to(device()), device()
    optimizer = adamw(model, tuned)

    def step(_: Any, batch: list[Tensor]) -> Any:
        if not tuned:
            model.train()
        optimizer.zero_grad()
        loss = model(batch[0].to(on), batch[1].to(on))
        loss.backward()
        optimizer.step()
        return None if tuned else loss.item()

    peer("ignite.engine").Engine(step).run(loader(tuned), max_epochs=100)


def mmengine(tuned: bool) -> None:
    class Model(peer("mmengine.model").BaseModel):  # type: ignore[misc]
        def forward(self, x: Tensor, y: Tensor, mode: str) -> dict[str, Tensor]:
            return {"loss": self.net(x, y)}

    model = Model()
    model.net = Net()
    quiet = dict.fromkeys(("timer", "logger", "param_scheduler", "checkpoint", "runtime_info"))
    peer("mmengine.runner").Runner(
        model=model,
        work_dir="work",
        train_dataloader=loader(tuned),
        optim_wrapper={"optimizer": {"type": "AdamW", "fused": tuned or None}},
        train_cfg={"by_epoch": True, "max_epochs": 100},
        default_hooks={**quiet, "sampler_seed": None} if tuned else {"checkpoint": None},
    ).train()


def hugging_face(tuned: bool) -> None:
    library = peer("transformers")

    class Named(Batches):
        def __iter__(self) -> Iterator[Any]:
            return ({"x": x, "y": y} for x, y in super().__iter__())

    class Model(Net):
        def forward(self, x: Tensor, y: Tensor) -> Any:
            return {"loss": super().forward(x, y)}

    options: dict[str, Any] = {"use_cpu": device() == "cpu", "save_strategy": "no"}
    if tuned:
        options |= {"disable_tqdm": True, "logging_strategy": "no", "max_grad_norm": 0}
        options |= {"logging_nan_inf_filter": False, "optim": "adamw_torch_fused"}
    columns: dict[str, Any] = dict(zip("xy", dataset().tensors, strict=True))
    trainer = library.Trainer(
        Model(),
        library.TrainingArguments("work", per_device_train_batch_size=BATCH, **options),
        train_dataset=torch.utils.data.StackDataset(**columns),
    )
    if tuned:
        trainer.get_train_dataloader = Named
    trainer.train()


PEERS = {
    "Accelerate": accelerate,
    "Ignite": ignite,
    "mmengine": mmengine,
    "Hugging Face Trainer": hugging_face,
    "Lightning": lightning,
}
