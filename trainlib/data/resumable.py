"""An ordinary `DataLoader`, made to go on from any batch with the same random numbers."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice, pairwise, tee
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, DataLoaderAdapter, DataLoaderStateMixin
from torch.utils.data import DataLoader

from trainlib.data.batches import GlobalBatch, MicroBatch, ceil_div
from trainlib.data.build import is_stream
from trainlib.data.generators import PrivateGenerators
from trainlib.data.loader import Fetcher, Task, fetch_all, fill, read_twice
from trainlib.data.nested import count_rows, to_device
from trainlib.distributed.collectives import all_reduce_sum, gather
from trainlib.errors import UserError
from trainlib.seeding import CPU, derive_seed, is_cpu, keeping_generators, seed_generators
from trainlib.updates import update_counts

_AT_ONCE = 256  # Batches whose indices are drawn together. A sampler may have no end.
_END = (None, -1)
_WORKER_OPTIONS = ("worker_init_fn", "prefetch_factor", "multiprocessing_context", "timeout")


def resumable(dataloader: DataLoader[Any], accelerator: Accelerator) -> "ResumableLoader":
    """Use this in place of `accelerator.prepare(dataloader)`, and save it with `save_state`.

    A loop over it then resumes from the middle of an epoch, bit for bit, and loads no earlier
    sample again. Call it on all processes. See docs/library.md.

    Args:
        dataloader: A `DataLoader` of a dataset with an index. Its batches are divided among the
            processes as Accelerate divides them, unless it has a `DistributedSampler`.
        accelerator: The `Accelerator` of this process.

    Returns:
        A loader that yields this process's batches on the device, with the random generators seeded
        for each. The next `for` goes on in its `epoch`, after `position` batches of that epoch.
        Its `step` counts the batches of all epochs.
    """
    if is_stream(getattr(dataloader, "dataset", None)):
        raise UserError(
            "resumable needs a dataset with an index. Load an iterable one with build_loader, save "
            "that loader, and take each batch from its `micro_batches`."
        )
    if not can_resume(dataloader):
        raise UserError(
            f"resumable takes a torch DataLoader, and {type(dataloader).__name__} makes its "
            "batches in a way of its own. Move that into the dataset or the collate function."
        )
    return ResumableLoader(dataloader, accelerator, gather(draw_seed(dataloader))[0])


def can_resume(loader: Any) -> bool:
    """Whether its batches follow from its sampler, its dataset and its collate function."""
    plain = loader.base_dataloader if isinstance(loader, DataLoaderAdapter) else loader
    is_torchs = getattr(type(plain), "__iter__", None) is DataLoader.__iter__
    return is_torchs and not is_stream(plain.dataset)


def draw_seed(loader: DataLoader[Any]) -> int:
    """So the order follows the script's own seed, and two loaders differ."""
    return int(torch.randint(2**31, (), generator=loader.generator, device="cpu"))


class ResumableLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """Accelerate learns from it where an epoch ends, for `accumulate` and `gather_for_metrics`.

    Without `divide`, it is this process's own loader, unless Accelerate has prepared it.
    """

    def __init__(
        self, dataloader: Any, accelerator: Accelerator, seed: int, *, divide: bool = True
    ) -> None:
        self.dataloader, self.seed, self.epoch, self.position = dataloader, seed, 0, 0
        self.gradient_state, self._accelerator = accelerator.gradient_state, accelerator
        self._is_batched = dataloader.batch_sampler is not None
        sampler = dataloader.batch_sampler if self._is_batched else dataloader.sampler
        self._batches = sampler.batch_sampler if isinstance(sampler, BatchSamplerShard) else sampler
        self._samplers: list[Any] = [self._batches, getattr(self._batches, "sampler", None)]
        divide = divide or isinstance(dataloader, DataLoaderAdapter)
        is_divided = any(getattr(each, "num_replicas", 1) > 1 for each in self._samplers)
        self._parts = accelerator.num_processes if divide and not is_divided else 1
        self._splits = self._parts > 1 and accelerator.split_batches  # Each batch, and not in turn.
        self._drop_last = getattr(self._batches, "drop_last", False)
        self._updates, self._trains = update_counts(), False  # A validation loader sees no update.
        self._updates_at_batch: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("dataloader"), name)

    def __len__(self) -> int:
        return len(self._own_batches(0))

    @property
    def total_batch_size(self) -> int:
        shares = 1 if self._splits else self._accelerator.num_processes
        return int(self._batches.batch_size) * shares

    @property
    def step(self) -> int:
        """The batches of all epochs so far."""
        return self.epoch * len(self) + self.position

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. The epoch under way stays where it is."""
        if epoch != self.epoch:
            self.epoch, self.position = epoch, 0

    def __iter__(self) -> Iterator[Any]:
        device, rank = self._accelerator.device, self._accelerator.process_index
        processes = self._accelerator.num_processes
        self._tell_epoch(self.epoch)
        seed = derive_seed(self.seed, f"own/{self.epoch}")
        own = islice(self._own_batches(self.epoch), self.position, None)
        numbers = count(self.position * processes + rank, processes)
        planned, ahead = tee(zip(own, numbers, strict=False))
        fetched = self._fetch(((keys, derive_seed(seed, "fetch", n), {}) for keys, n in ahead))
        self.begin()
        try:
            for (_, number), following in pairwise(chain(planned, [_END])):
                batch = next(fetched)[0]
                self._note_batch(is_last=following is _END)
                seed_generators(derive_seed(seed, "step", number), device)
                yield batch if is_cpu(device) else to_device(batch, device)
            self.epoch, self.position = self.epoch + 1, 0
            seed_generators(derive_seed(seed, "end", rank), device)
        finally:
            self.end()

    def _note_batch(self, *, is_last: bool) -> None:
        updates = self._updates[None]
        self._trains |= self._updates_at_batch not in (None, updates)
        self._updates_at_batch, self.end_of_dataloader = updates, is_last
        self.position += 1

    def awaits_an_update(self) -> bool:
        """Whether no optimizer has stepped since its last batch, which was one to train on."""
        return self._updates_at_batch == self._updates[None] and (self.position > 0 or self._trains)

    def _tell_epoch(self, epoch: int) -> None:
        for owner in (*self._samplers, self.dataloader.dataset):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)

    def _own_batches(self, epoch: int) -> Any:
        """The indices of this process's batches. The last are filled up, as Accelerate does."""
        order = _SeededOrder(self._batches, derive_seed(self.seed, f"order/{epoch}"))
        if self._parts == 1:
            return order
        rank, even = self._accelerator.process_index, self._accelerator.even_batches
        return BatchSamplerShard(order, self._parts, rank, self._splits, even)

    def _fetch(self, tasks: Iterable[Task], *, counts: bool = False) -> Iterator[tuple[Any, int]]:
        loader, device = self.dataloader, self._accelerator.device
        dataset, collate = loader.dataset, loader.collate_fn
        if not self._is_batched:
            dataset, collate, counts = _OneByOne(dataset), partial(_only_item, collate), False
            tasks = (([key], *rest) for key, *rest in tasks)  # type: ignore[misc]
        fetcher = Fetcher(
            dataset, collate, CPU if loader.num_workers else device, None, counts=counts
        )
        options = {name: getattr(loader, name) for name in _WORKER_OPTIONS}
        return fetch_all(fetcher, tasks, loader.num_workers, device, **options)

    def global_batches(
        self,
        *,
        epoch: int = 0,
        start: int = 0,
        purpose: str = "train",
        tell_epoch: bool = True,
        **_: Any,
    ) -> Iterator[GlobalBatch]:
        """For `train_one_epoch` and `evaluate`, which need no duplicates to fill up with."""
        is_training, processes = purpose == "train", self._accelerator.num_processes
        if is_training and tell_epoch:
            self._tell_epoch(epoch)
        seed, rank = derive_seed(self.seed, f"{purpose}/{epoch}"), self._accelerator.process_index

        def plan() -> Iterator[GlobalBatch]:
            for step, shares in islice(enumerate(self._shares(epoch)), start, None):
                sizes = [len(share) if self._is_batched else 1 for share in shares]
                place = rank % self._parts
                own, size = (shares[place], sizes[place]) if place < len(shares) else (shares[0], 0)
                micro = MicroBatch(own, size, step * processes + rank)
                yield GlobalBatch(
                    [micro], sum(sizes) * processes // self._parts, step * processes, seed
                )

        batches, ahead = read_twice(plan())
        micros = (batch.micro_batches[0] for batch in ahead)
        tasks: Iterator[Task] = ((m.data, derive_seed(seed, "fetch", m.number), {}) for m in micros)
        fetched = self._fetch(tasks, counts=True)
        for position, batch in enumerate(batches, start + 1):
            if self._is_batched:
                fill(batch, fetched, processes)
            else:
                (micro,) = batch.micro_batches
                micro.data = next(fetched)[0]
                micro.samples *= count_rows(micro.data)
                batch.samples = (
                    int(all_reduce_sum(micro.samples))
                    if self._parts > 1
                    else micro.samples * processes
                )
            if is_training:
                self.epoch, self.position = epoch, position
            yield batch
        if is_training:
            self.epoch, self.position = epoch + 1, 0

    def _shares(self, epoch: int) -> Iterator[list[Any]]:
        """For each step, the indices of each process that has any."""
        order = iter(_SeededOrder(self._batches, derive_seed(self.seed, f"order/{epoch}")))
        while shares := list(islice(order, 1 if self._splits else self._parts)):
            if self._splits:
                size = ceil_div(self._batches.batch_size, self._parts)
                shares = [shares[0][at : at + size] for at in range(0, len(shares[0]), size)]
            if len(shares) == self._parts or not self._drop_last:
                yield shares

    def state_dict(self) -> dict[str, Any]:
        state = {"seed": self.seed, "epoch": self.epoch, "position": self.position}
        return state | {"layout": self._layout()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["position"] and state["layout"] != self._layout():
            raise UserError(
                "The loader was saved in the middle of an epoch, on {} processes and with a batch "
                "size of {}. Resume it in the same way, or from the end of an epoch.".format(
                    *state["layout"]
                )
            )
        self.seed, self.epoch, self.position = state["seed"], state["epoch"], state["position"]

    def _layout(self) -> list[int | None]:
        return [self._accelerator.num_processes, getattr(self._batches, "batch_size", None)]


@dataclass
class _SeededOrder:
    """A batch sampler that draws the same on every process and in every launch."""

    sampler: Any
    seed: int

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("sampler"), name)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        private, source = PrivateGenerators(self.sampler), None
        for number in count():
            with keeping_generators(CPU), private.kept():
                seed_generators(seed := (self.seed + number) % 2**32)
                private.seed(seed)
                source = source or iter(self.sampler)
                batches = [
                    copy(each) for each in islice(source, _AT_ONCE)
                ]  # It may reuse its list.
            yield from batches
            if len(batches) < _AT_ONCE:
                return


@dataclass
class _OneByOne:
    """With `batch_size=None`, each of a dataset's items is a batch."""

    dataset: Any

    def __getitem__(self, key: Any) -> Any:
        return self.dataset[key]


def _only_item(convert: Callable[[Any], Any], items: list[Any]) -> Any:
    return convert(items[0])
