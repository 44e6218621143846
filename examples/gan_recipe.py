"""A GAN that learns a ring, for the unedited train.py: --recipe examples/gan_recipe.py"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim import Adam, Optimizer

import trainlib as tl


def build_data() -> dict[str, tl.GeneratedData]:
    def draw_ring(count: int) -> Tensor:
        return 2 * nn.functional.normalize(torch.randn(count, 2)) + 0.05 * torch.randn(count, 2)

    return {"train": tl.GeneratedData(draw_ring, batches=50)}


def build_model() -> nn.ModuleDict:
    def net(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, outputs))

    return nn.ModuleDict({"generator": net(2, 2), "critic": net(2, 1)})


def build_optimizers(model: nn.ModuleDict, lr: float) -> dict[str, Optimizer]:
    return {name: Adam(net.parameters(), lr, betas=(0.5, 0.99)) for name, net in model.items()}


def compute_loss(model: nn.ModuleDict, real: Tensor) -> dict[str, Tensor]:
    fake = model["generator"](torch.randn_like(real))
    return {"loss": softplus(-model["critic"](fake)).mean(), "radius": fake.norm(dim=1).mean()}


def train_step(
    model: nn.ModuleDict, real: Tensor, optimizers: Mapping[str, Optimizer]
) -> dict[str, Tensor]:
    fake = model["generator"](torch.randn_like(real)).detach()
    critic_loss = softplus(-model["critic"](real)).mean() + softplus(model["critic"](fake)).mean()
    optimizers["critic"].zero_grad()
    critic_loss.backward()
    optimizers["critic"].step()

    result = compute_loss(model, real)
    optimizers["generator"].zero_grad()
    result["loss"].backward()
    optimizers["generator"].step()
    return {**result, "critic_loss": critic_loss}
