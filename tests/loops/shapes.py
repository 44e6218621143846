"""Plain torch loops of the usual shapes, each made resumable by the README's lines.

Each has 2 epochs of 6 batches on every process, and returns all of its weights. It calls
`visit(step)` in the middle of its body, and declares all of its state but `leave_out`.
"""

import math
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import trainlib as tl

EPOCHS = 2


def set_up(*, shuffle=True):
    """Seed the script, join the processes if there are several, and return the DataLoader."""
    processes = int(os.environ.get("WORLD_SIZE", 1))
    if processes > 1 and not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    data = torch.randn(24 * processes, 4)
    if processes == 1:
        return DataLoader(data, batch_size=4, shuffle=shuffle)
    return DataLoader(data, batch_size=4, sampler=DistributedSampler(data, shuffle=shuffle))


def shared(model):
    if dist.is_initialized():
        return DistributedDataParallel(model, broadcast_buffers=False)
    return model


def without(name, **state):
    return {key: value for key, value in state.items() if key != name}


def weights(*models):
    return [tensor.clone() for model in models for tensor in model.state_dict().values()]


def scheduler_after_optimizer(folder, visit, leave_out=None, **options):
    loader = set_up()
    model = shared(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 4)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    state = without(leave_out, model=model, optimizer=optimizer, scheduler=scheduler)
    loader = tl.resumable(loader, folder=folder, state=state, **options)
    for _ in range(loader.epoch, EPOCHS):
        losses = []
        for x in loader:
            loss = (model(x) - x).square().mean()
            loss.backward()
            optimizer.step()
            visit(loader.step)
            scheduler.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        print(sum(losses) / len(losses))
    return weights(model)


def gan_with_preview(folder, visit, leave_out=None, **options):
    loader = set_up()
    generator = shared(nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)))
    critic = shared(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))
    for_generator = torch.optim.Adam(generator.parameters(), 0.01, betas=(0.5, 0.999))
    for_critic = torch.optim.Adam(critic.parameters(), 0.01, betas=(0.5, 0.999))
    state = without(
        leave_out,
        generator=generator,
        critic=critic,
        for_generator=for_generator,
        for_critic=for_critic,
    )
    loader = tl.resumable(loader, folder=folder, state=state, **options)
    preview_noise = torch.randn(4, 2)
    for _ in range(loader.epoch, EPOCHS):
        for real in loader:
            fake = generator(torch.randn(4, 2))
            for_critic.zero_grad()
            real_score, fake_score = critic(torch.cat([real, fake.detach()])).chunk(2)
            nn.functional.softplus(fake_score - real_score).mean().backward()
            for_critic.step()
            visit(loader.step)
            for_generator.zero_grad()
            nn.functional.softplus(-critic(fake)).mean().backward()
            for_generator.step()
            if loader.step % 2:
                with torch.no_grad():
                    generator(preview_noise)  # It moves BatchNorm's statistics.
    # Each process has statistics of its own, and a checkpoint has those of the first.
    return weights(generator, critic) if not dist.is_initialized() or not dist.get_rank() else []


def accumulation_with_rate_by_index(folder, visit, leave_out=None, **options):
    loader = set_up()
    model = shared(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    state = without(leave_out, model=model, optimizer=optimizer)
    loader = tl.resumable(loader, folder=folder, state=state, **options)
    for epoch in range(loader.epoch, EPOCHS):
        optimizer.zero_grad()
        for index, x in enumerate(loader, 0 if leave_out == "index" else loader.position):
            if index % 2 == 0:
                share = (epoch + index / len(loader)) / EPOCHS
                optimizer.param_groups[0]["lr"] = 0.05 * (1 + math.cos(math.pi * share))
            (model(x) - x).square().mean().backward()
            visit(loader.step)
            if index % 2 == 1:
                optimizer.step()
                optimizer.zero_grad()
    return weights(model)


def truncated_backpropagation(folder, visit, leave_out=None, **options):
    loader = set_up(shuffle=False)
    model = shared(nn.GRUCell(4, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    at_start = torch.zeros(4, 4)
    carried = {"hidden": at_start}
    state = without(leave_out, model=model, optimizer=optimizer, carried=carried)
    loader = tl.resumable(loader, folder=folder, state=state, **options)
    for _ in range(loader.epoch, EPOCHS):
        carried["hidden"] = at_start
        for x in loader:
            carried["hidden"] = model(x, carried["hidden"].detach())
            optimizer.zero_grad()
            (carried["hidden"] - x).square().mean().backward()
            visit(loader.step)
            optimizer.step()
    return weights(model)


# Each loop, with the pieces of its state.
PIECES = {
    scheduler_after_optimizer: ["model", "optimizer", "scheduler"],
    gan_with_preview: ["generator", "critic", "for_generator", "for_critic"],
    accumulation_with_rate_by_index: ["model", "optimizer", "index"],
    truncated_backpropagation: ["model", "optimizer", "carried"],
}
