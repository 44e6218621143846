"""One optimizer step's batch, as one process sees it."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator

from trainlib.errors import UserError
from trainlib.seeding import derive_seed, seed_generators


@dataclass(slots=True)
class MicroBatch:
    data: Any  # What the collate function returned.
    samples: int  # 0 for a filler, which only keeps this process in step with the others.
    number: int  # Its place in the run, whichever process it was dealt to.


@dataclass(slots=True)
class GlobalBatch:
    """This process's micro-batches of one step. Every process has equally many."""

    micro_batches: list[MicroBatch]
    samples: int  # On all processes together.
    number: int = 0  # That of the step's first micro-batch.
    seed: int | None = None  # None leaves the generators alone, as an ordinary DataLoader does.
    uses: int = 0  # train_step calls so far, so that a second call draws other numbers.

    def reseed(self, purpose: str, device: torch.device, micro: MicroBatch | None = None) -> None:
        """Seed the generators for one micro-batch, or else alike on all processes."""
        if self.seed is not None:
            number = self.number if micro is None else micro.number
            seed_generators(derive_seed(self.seed, f"{purpose}/{self.uses}", number), device)


def map_nest(function: Callable[[Any], Any], nest: Any) -> Any:
    """Apply a function to the leaves of tuples, lists and mappings. A list of strings is a leaf."""
    if isinstance(nest, MutableMapping):
        result = copy.copy(nest)
        result.update({key: map_nest(function, value) for key, value in nest.items()})
        return result
    if isinstance(nest, Mapping):
        return {key: map_nest(function, value) for key, value in nest.items()}
    if isinstance(nest, torch.nn.utils.rnn.PackedSequence):
        return function(nest)  # Its own `to` knows that the batch sizes stay on the host.
    if isinstance(nest, list | tuple) and not all(isinstance(item, str) for item in nest):
        items = [map_nest(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return function(nest)


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch on the device, with its keys, dtypes and strings unchanged."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.is_cpu and device.type == "cuda":
            return _copy_beside_compute(leaf, device)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return batch if device.type == "cpu" else map_nest(move, batch)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _copy_beside_compute(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The host runs ahead of the GPU, so on its own stream this overlaps the previous step."""
    stream, compute = _copy_stream(device), torch.cuda.current_stream(device)
    if tensor.layout != torch.strided or 0 in tensor.stride():  # These cannot be pinned.
        return tensor.to(device)
    with torch.cuda.stream(stream):
        copied = tensor.pin_memory().to(device, non_blocking=True)
    compute.wait_stream(stream)
    copied.record_stream(compute)
    return copied


def _is_column(leaf: Any) -> bool:
    return isinstance(leaf, list | tuple) or getattr(leaf, "ndim", 0) > 0


def as_global_batch(batch: Any, accelerator: Accelerator, number: int = 0) -> GlobalBatch:
    """Take an ordinary batch as this process's equal share of a step."""
    if isinstance(batch, GlobalBatch):
        return batch
    leaves: list[Any] = []
    map_nest(leaves.append, batch)
    samples = next((len(leaf) for leaf in leaves if _is_column(leaf)), 1)
    first = number * accelerator.num_processes
    micro = MicroBatch(batch, samples, first + accelerator.process_index)
    return GlobalBatch([micro], samples * accelerator.num_processes, first)


def global_batches(
    loader: Iterable[Any],
    accelerator: Accelerator,
    *,
    epoch: int = 0,
    start: int = 0,
    purpose: str = "train",
) -> Iterator[GlobalBatch]:
    """An epoch from its step `start` on, from `build_loader` or from an ordinary DataLoader."""
    if hasattr(loader, "global_batches"):
        yield from loader.global_batches(epoch=epoch, start=start, purpose=purpose)
        return
    if purpose == "train" and hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)
    for number, data in islice(enumerate(loader), start, None):
        batch = as_global_batch(data, accelerator, number)
        remainder = getattr(loader, "remainder", 0)
        if getattr(loader, "end_of_dataloader", False) and 0 < remainder < batch.samples:
            _drop_padding(batch, remainder, accelerator.process_index)
        yield batch


def next_epoch(loader: Any) -> int:
    """For loops that keep no Progress: the loader's own count, so that each epoch is reshuffled."""
    return int(getattr(loader, "iteration", 0))  # A prepared DataLoader's name for it, and ours.


def _drop_padding(batch: GlobalBatch, real: int, rank: int) -> None:
    """A prepared DataLoader fills its last batch with duplicates, which must not count."""
    (micro,) = batch.micro_batches
    full = micro.samples
    batch.samples, micro.samples = real, min(max(real - rank * full, 0), full)
    keep = micro.samples or full
    micro.data = map_nest(lambda x: x[:keep] if _is_column(x) and len(x) == full else x, micro.data)


def count(micro: MicroBatch, count_items: Callable[[Any], Any] | None) -> float:
    """How many items the micro-batch's means are over."""
    if count_items is None or not micro.samples:
        return micro.samples
    items = count_items(micro.data)
    if getattr(items, "ndim", 0) or not hasattr(items, "__float__") or not float(items) >= 0:
        raise UserError(f"count_items must return one number, 0 or more, not {items!r}.")
    return float(items)
