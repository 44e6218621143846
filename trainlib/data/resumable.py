"""An ordinary `DataLoader`, made to go on from any batch with the same random numbers."""

from collections.abc import Iterable, Iterator, Sized
from itertools import chain, count, islice, pairwise, tee
from typing import Any
from weakref import WeakKeyDictionary

from accelerate import Accelerator
from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderAdapter,
    DataLoaderStateMixin,
    SkipBatchSampler,
)
from torch.utils.data import DataLoader

from trainlib.data.batches import GlobalBatch, MicroBatch, ceil_div
from trainlib.data.fetching import Fetcher, Task, fetch_all, fill, is_stream, read_twice
from trainlib.data.nested import count_rows, to_device
from trainlib.data.samplers import SeededOrder, State, is_same, read_state, write_state
from trainlib.distributed.collectives import all_reduce_sum, gather
from trainlib.errors import UserError
from trainlib.seeding import (
    CPU,
    borrowing_generators,
    derive_seed,
    draw_seed,
    is_cpu,
    seed_generators,
)
from trainlib.updates import update_counts

_END = (None, -1)
_WORKER_OPTIONS = (
    "worker_init_fn",
    "prefetch_factor",
    "multiprocessing_context",
    "timeout",
    "pin_memory",
)
# The persistent workers of each DataLoader, by whether they count the samples. They end with it.
_IDLE_WORKERS: WeakKeyDictionary[Any, dict[bool, list[DataLoader[Any]]]] = WeakKeyDictionary()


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
        for each. Each `for` starts a new pass, except that the first after `load_state` goes on in
        the saved `epoch`, after `position` batches. Its `step` counts the batches of all epochs.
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
    return ResumableLoader(dataloader, accelerator, gather(draw_seed(dataloader.generator))[0])


def can_resume(loader: Any) -> bool:
    """Whether its batches follow from its sampler, its dataset and its collate function."""
    plain = loader.base_dataloader if isinstance(loader, DataLoaderAdapter) else loader
    is_torchs = getattr(type(plain), "__iter__", None) is DataLoader.__iter__
    if not is_torchs or is_stream(plain.dataset) or getattr(loader, "skip_batches", False):
        return False
    return not any(isinstance(s, SkipBatchSampler) for s in (plain.sampler, plain.batch_sampler))


class ResumableLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """Accelerate learns from it where an epoch ends, for `accumulate` and `gather_for_metrics`.

    Without `divide`, it is this process's own loader, unless Accelerate has prepared it.
    """

    def __init__(
        self, dataloader: Any, accelerator: Accelerator, seed: int, *, divide: bool = True
    ) -> None:
        self.dataloader, self.seed, self.epoch, self.position = dataloader, seed, 0, 0
        self.step = 0  # The batches of all epochs so far.
        self._is_loaded = False  # Whether the next `for` goes on with a saved pass.
        self._left_at: dict[str, int] = {}  # The counters at a `break`, for a save that follows it.
        self.gradient_state, self._accelerator = accelerator.gradient_state, accelerator
        self._is_batched = dataloader.batch_sampler is not None
        sampler = dataloader.batch_sampler if self._is_batched else dataloader.sampler
        self._batches = sampler.batch_sampler if isinstance(sampler, BatchSamplerShard) else sampler
        self._samplers: list[Any] = [self._batches, getattr(self._batches, "sampler", None)]
        self._is_told_its_epoch = divide  # A script that keeps its DataLoader does that itself.
        divide = divide or isinstance(dataloader, DataLoaderAdapter)
        is_divided = any(getattr(each, "num_replicas", 1) > 1 for each in self._samplers)
        self._parts = accelerator.num_processes if divide and not is_divided else 1
        self._splits = self._parts > 1 and accelerator.split_batches  # Each batch, and not in turn.
        self._drop_last = getattr(self._batches, "drop_last", False)
        self._as_built = self._sampler_state() if self._is_told_its_epoch else {}
        self._at_start: State = {}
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

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. The epoch under way stays where it is."""
        self._left_at = {}
        if epoch != self.epoch:
            self.epoch, self.position, self.end_of_dataloader = epoch, 0, False

    def __iter__(self) -> Iterator[Any]:
        self._leave_pass()  # An earlier iterator may still be alive.
        self._is_loaded = False  # Here, since `zip` may never ask for a batch.
        return self._read_pass()

    def _leave_pass(self) -> None:
        """Move on from the pass under way, so that the next `for` starts a new one."""
        if self._is_loaded or not self.position:
            return
        counters = {} if self.end_of_dataloader else self._counters()
        if counters and self.position == 1:  # `next(iter(loader))` must not use up an epoch.
            self.seed += 1
            self.position = 0
        else:
            self.set_epoch(self.epoch + 1)
        self._left_at = counters

    def _read_pass(self) -> Iterator[Any]:
        device, rank = self._accelerator.device, self._accelerator.process_index
        processes = self._accelerator.num_processes
        self._left_at = {}
        self._updates_at_batch = None
        self._tell_epoch(self.epoch)
        epoch, seed = self.epoch, derive_seed(self.seed, f"own/{self.epoch}")
        own = islice(self._own_batches(self.epoch), self.position, None)
        numbers = count(self.position * processes + rank, processes)
        planned, ahead = tee(zip(own, numbers, strict=False))
        tasks: Iterator[Task] = ((keys, derive_seed(seed, "fetch", n), {}) for keys, n in ahead)
        fetched = self._fetch(tasks, in_order=self.dataloader.in_order)
        step = self.step
        self.begin()
        try:
            with borrowing_generators(device):
                for (_, number), following in pairwise(chain(planned, [_END])):
                    batch = next(fetched)[0]
                    self._note_batch(is_last=following is _END)
                    seed_generators(derive_seed(seed, "step", number), device)
                    step = self.step
                    yield batch if is_cpu(device) else to_device(batch, device)
                    if self.step != step:
                        raise UserError(
                            "Two loops are going through one resumable loader. Give each its own."
                        )
            self.set_epoch(epoch + 1)
        finally:
            if self.step == step:  # Otherwise a later loop has taken over.
                self._leave_pass()
            self.end()

    def _note_batch(self, *, is_last: bool) -> None:
        updates = self._updates[None]
        self._trains |= self._updates_at_batch not in (None, updates)
        self._updates_at_batch, self.end_of_dataloader = updates, is_last
        self.position, self.step = self.position + 1, self.step + 1

    def awaits_an_update(self) -> bool:
        """Whether no optimizer has stepped since its last batch, which was one to train on."""
        return self._updates_at_batch == self._updates[None] and (self.position > 0 or self._trains)

    def _tell_epoch(self, epoch: int) -> None:
        """A sampler's state, such as a list that it shuffles, is set as it was at the start."""
        if self.position:
            write_state(self._samplers, self._as_built | self._at_start)
        else:
            self._at_start = self._changed_state()
        for owner in (*self._samplers, self.dataloader.dataset):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)

    def _sampler_state(self) -> State:
        return read_state(self._samplers, self.dataloader.dataset)

    def _changed_state(self) -> State:
        now = self._sampler_state()
        return {k: v for k, v in now.items() if not is_same(v, self._as_built.get(k))}

    def _own_batches(self, epoch: int) -> Any:
        """The indices of this process's batches. The last are filled up, as Accelerate does."""
        order = SeededOrder(self._batches, derive_seed(self.seed, f"order/{epoch}"))
        if self._parts == 1:
            return order
        rank, even = self._accelerator.process_index, self._accelerator.even_batches
        return BatchSamplerShard(order, self._parts, rank, self._splits, even)

    def _fetch(
        self, tasks: Iterable[Task], *, counts: bool = False, in_order: bool = True
    ) -> Iterator[tuple[Any, int]]:
        loader, device = self.dataloader, self._accelerator.device
        seeded = CPU if loader.num_workers else device
        fetcher = Fetcher(loader.dataset, loader.collate_fn, seeded, None, counts, self._is_batched)
        options = {name: getattr(loader, name) for name in _WORKER_OPTIONS}
        if loader.persistent_workers:
            options["idle"] = _IDLE_WORKERS.setdefault(loader, {}).setdefault(counts, [])
        return fetch_all(fetcher, tasks, loader.num_workers, device, in_order=in_order, **options)

    def global_batches(
        self, *, epoch: int = 0, start: int = 0, purpose: str = "train", step: int = 0
    ) -> Iterator[GlobalBatch]:
        """For `train_one_epoch` and `evaluate`, which need no duplicates to fill up with."""
        is_training, processes = purpose == "train", self._accelerator.num_processes
        if is_training and self._is_told_its_epoch:
            self.epoch, self.position = epoch, start
            self._is_loaded, self._left_at = False, {}
            self._tell_epoch(epoch)
        rank = self._accelerator.process_index
        # After another batch size in this epoch, the numbers from `start` on may have been used.
        seed = derive_seed(self.seed, f"{purpose}/{epoch}/{step - start}")

        def plan() -> Iterator[GlobalBatch]:
            for number, shares in islice(enumerate(self._shares(epoch)), start, None):
                sizes = [len(share) if self._is_batched else 1 for share in shares]
                place = rank % self._parts
                own, size = (shares[place], sizes[place]) if place < len(shares) else (shares[0], 0)
                micro = MicroBatch(own, size, number * processes + rank)
                yield GlobalBatch(
                    [micro], sum(sizes) * processes // self._parts, number * processes, seed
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
                self.epoch, self.position, self.step = epoch, position, self.step + 1
            yield batch
        if is_training:
            self.epoch, self.position = epoch + 1, 0

    def _shares(self, epoch: int) -> Iterator[list[Any]]:
        """For each step, the indices of each process that has any."""
        order = iter(SeededOrder(self._batches, derive_seed(self.seed, f"order/{epoch}")))
        while shares := list(islice(order, 1 if self._splits else self._parts)):
            if self._splits:
                size = ceil_div(self._batches.batch_size, self._parts)
                shares = [shares[0][at : at + size] for at in range(0, len(shares[0]), size)]
            if len(shares) == self._parts or not self._drop_last:
                yield shares

    def _counters(self) -> dict[str, int]:
        return {
            "seed": self.seed,
            "epoch": self.epoch,
            "position": self.position,
            "step": self.step,
        }

    def state_dict(self) -> dict[str, Any]:
        """Call it on all processes, if the sampler keeps state."""
        state: dict[str, Any] = self._left_at or self._counters()
        changed = self._at_start if state["position"] else self._changed_state()
        state = state | {"layout": self._layout(), "is_at_end": self.end_of_dataloader}
        return state | {"samplers": gather(changed) if changed else [{}]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._counters():
            setattr(self, name, state[name])
        self.end_of_dataloader = state["is_at_end"]
        self._is_loaded, self._left_at = True, {}
        own = state["samplers"][self._accelerator.process_index % len(state["samplers"])]
        self._at_start = own
        write_state(self._samplers, self._at_start)
        if self.position and state["layout"] != self._layout():
            if not self.end_of_dataloader:
                raise UserError(
                    "The loader was saved in the middle of an epoch, on {} processes, with a batch "
                    "size of {} and {} samples. Resume it in the same way, or from the end of an "
                    "epoch.".format(*state["layout"])
                )
            self.set_epoch(self.epoch + 1)

    def _layout(self) -> list[int | None]:
        samples = len(self.dataset) if isinstance(self.dataset, Sized) else None
        return [
            self._accelerator.num_processes,
            getattr(self._batches, "batch_size", None),
            samples,
        ]
