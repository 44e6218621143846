"""A GAN that learns a ring: two optimizers through `step_fn`. It resumes exactly.

python examples/gan.py [FOLDER]
accelerate launch --multi_gpu --num_processes 2 examples/gan.py [FOLDER]
"""

import sys
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.functional import softplus

import trainlib as tl

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/gan")
accelerator = tl.build_accelerator()
tl.seed_everything(0)


def draw_ring(count: int) -> Tensor:
    angles = 2 * torch.pi * torch.rand(count)
    return 2 * torch.stack([angles.cos(), angles.sin()], dim=1) + 0.05 * torch.randn(count, 2)


def build_net(inputs: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    return nn.Sequential(*layers).to(accelerator.device)


generator, critic = build_net(8, 2), build_net(2, 1)


def critic_loss(critic: nn.Module, real: Tensor) -> Tensor:
    fake = generator(torch.randn(len(real), 8, device=real.device)).detach()
    return softplus(-critic(real)).mean() + softplus(critic(fake)).mean()


def generator_loss(generator: nn.Module, real: Tensor) -> dict[str, Tensor]:
    fake = generator(torch.randn(len(real), 8, device=real.device))
    return {"loss": softplus(-critic(fake)).mean(), "radius": fake.norm(dim=1).mean()}


def gan_step(
    models: Any, batch: tl.GlobalBatch, optimizers: Any, accelerator: Accelerator, **options: Any
) -> dict[str, Any]:
    """Each call of train_step is seeded on its own, so the two losses draw different noise."""
    first = tl.train_step(models[0], batch, optimizers[0], accelerator, **options)
    second = tl.train_step(models[1], batch, optimizers[1], accelerator, **options)
    return {**second, "critic_loss": first["loss"]} if second["items"] else second


optimizers = [
    tl.build_optimizer(net, type="Adam", lr=1e-3, betas=(0.5, 0.99)) for net in (critic, generator)
]
models = (
    tl.prepare_model(critic, critic_loss, accelerator),
    tl.prepare_model(generator, generator_loss, accelerator),
)
ring = tl.GeneratedData(draw_ring, batches=100)
loader = tl.build_loader(ring, accelerator, batch_size=128, micro_batch_size=64)
progress, hooks = tl.Progress(loader.steps_per_epoch, epochs=4), tl.Hooks()

state = {"generator": generator, "critic": critic, "progress": progress}
state |= {"critic_optimizer": optimizers[0], "generator_optimizer": optimizers[1]}
if checkpoint := tl.find_checkpoint(folder):
    tl.load_state(checkpoint, state, accelerator=accelerator)


@hooks.every(30)
def save() -> None:
    tl.save_state(folder, state, accelerator=accelerator)


while not progress.done:
    means = tl.train_one_epoch(
        models, loader, optimizers, accelerator, progress=progress, hooks=hooks, step_fn=gan_step
    )
    accelerator.print(f"epoch {progress.epoch}: radius {means['radius']:.2f} of 2", flush=True)
accelerator.end_training()
