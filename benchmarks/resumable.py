"""Three ways to resume a loop of one's own, late in an epoch: python benchmarks/resumable.py"""

import copy
import time
from collections.abc import Callable
from itertools import islice
from statistics import median
from typing import Any

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

import trainlib as tl

SAMPLES, BATCH, ROUNDS = 64_000, 32, 15
STOP_AT = SAMPLES // BATCH * 9 // 10
WAYS = ("tl.resumable", "skip_first_batches", "StatefulDataLoader")
accelerator = Accelerator(
    cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True)
)


class Augmented(Dataset[tuple[Tensor, int]]):
    rows = torch.randn(SAMPLES, 64, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.rows[index] + 0.1 * torch.randn(64), index % 10


def build(way: str, workers: int) -> tuple[Any, dict[str, Any], Callable[[Any], None]]:
    """The loader, what there is to save, and the step."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    kind: Any = StatefulDataLoader if way == "StatefulDataLoader" else DataLoader
    loader = kind(Augmented(), BATCH, shuffle=True, num_workers=workers)
    state = {"model": model, "optimizer": optimizer}
    if way == "skip_first_batches":
        loader = accelerator.prepare(loader)
    else:
        loader = tl.resumable(loader, accelerator) if way == "tl.resumable" else loader
        state["loader"] = loader

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.cross_entropy(model(batch[0]), batch[1]))
        optimizer.step()

    return loader, state, step


def resume(way: str, workers: int) -> tuple[bool, float]:
    """Whether the weights come out equal, and the seconds until the first batch."""
    loader, state, step = build(way, workers)
    for number, batch in enumerate(loader, 1):
        step(batch)
        if number == STOP_AT:
            saved = copy.deepcopy({name: each.state_dict() for name, each in state.items()})
            generator = torch.get_rng_state()
    whole = state["model"][0].weight

    loader, state, step = build(way, workers)
    for name, each in state.items():
        each.load_state_dict(saved[name])
    torch.set_rng_state(generator)  # As Accelerate's load_state does.
    began, seconds = time.perf_counter(), 0.0
    if way == "skip_first_batches":
        loader = accelerator.skip_first_batches(loader, STOP_AT)
    for batch in loader:
        seconds = seconds or time.perf_counter() - began
        step(batch)
    return torch.equal(whole, state["model"][0].weight), seconds


def step_time(way: str) -> float:
    loader, _, step = build(way, 0)
    began = time.process_time()
    for batch in islice(loader, 512):
        step(batch)
    return time.process_time() - began


def main() -> None:
    torch.set_num_threads(1)
    rounds = [{way: step_time(way) for way in WAYS} for _ in range(ROUNDS)]
    print(
        "| | Equal weights: no workers, 2 workers | Seconds to resume | Step / prepared loader's |"
    )
    for way in WAYS:
        (is_equal, seconds), (with_workers, _) = resume(way, 0), resume(way, 2)
        ratios = [each[way] / each["skip_first_batches"] for each in rounds]
        cost = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {way} | {is_equal}, {with_workers} | {seconds:.3f} | {cost} |")


if __name__ == "__main__":
    main()
