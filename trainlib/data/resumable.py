"""An ordinary `DataLoader`, made to resume from any batch with the same random numbers."""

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
from trainlib.data.fetching import Fetcher, Task, fetch_all, fill_batch, is_stream, read_twice
from trainlib.data.nested import count_rows, to_device
from trainlib.data.samplers import SamplerState, SeededSampler
from trainlib.distributed.collectives import all_reduce_sum, gather
from trainlib.errors import UserError
from trainlib.seeding import (
    CPU,
    borrowing_generators,
    derive_seed,
    seed_generators,
)
from trainlib.updates import update_counts

_WORKER_OPTIONS = (
    "worker_init_fn",
    "prefetch_factor",
    "multiprocessing_context",
    "timeout",
    "pin_memory",
)
# The persistent workers that wait for each DataLoader's next pass, by their `Fetcher.counts`. They
# are kept here since a temporary ResumableLoader lasts one epoch. They end with the DataLoader.
_IDLE_WORKERS: WeakKeyDictionary[Any, dict[bool, list[DataLoader[Any]]]] = WeakKeyDictionary()


def can_resume(loader: Any) -> bool:
    """Return whether a loader's batches follow from its sampler, dataset and collate function.

    That holds for a `DataLoader`, prepared or not, unless it overrides `__iter__`, reads a stream,
    or comes from Accelerate's `skip_first_batches`.
    """
    base = loader.base_dataloader if isinstance(loader, DataLoaderAdapter) else loader
    if getattr(type(base), "__iter__", None) is not DataLoader.__iter__:
        return False
    if is_stream(base.dataset) or getattr(loader, "skip_batches", False):
        return False
    return not (
        isinstance(base.sampler, SkipBatchSampler)
        or isinstance(base.batch_sampler, SkipBatchSampler)
    )


class ResumableLoader(DataLoaderStateMixin):  # type: ignore[misc]
    """Runs a DataLoader's sampler, dataset and collate function itself, under derived seeds.

    A custom training loop iterates over it, and `train_one_epoch` and `evaluate` call its
    `global_batches`. Through the mixin, Accelerate learns where an epoch ends, for `accumulate` and
    `gather_for_metrics`. The mixin reads `gradient_state`, `_drop_last` and `total_batch_size`.

    Args:
        dataloader: A DataLoader that `can_resume` accepts.
        accelerator: The `Accelerator` of this process.
        seed: The order and all draws are derived from it.
        is_temporary: True if it wraps, for one epoch, a DataLoader that the script itself keeps.
            The script then calls the sampler's `set_epoch`, and the batches are divided among the
            processes only if the script has prepared the DataLoader.
        is_as_given: True to divide the batches and move them to the device only if the DataLoader
            itself would, since the script has prepared it.

    Attributes:
        is_whole: Whether each process gets all of the data, and not a share of them.
        order_number: Loaders with the same seed shuffle alike, unless they differ in this.
    """

    # Not a global: an iterator that is closed at exit needs it after the globals are gone.
    _COUNTERS = ("seed", "epoch", "position", "step")

    def __init__(
        self,
        dataloader: Any,
        accelerator: Accelerator,
        seed: int,
        *,
        is_temporary: bool = False,
        is_as_given: bool = False,
    ) -> None:
        self.dataloader = dataloader
        self.seed = seed
        self.epoch = 0
        self.position = 0  # The batches of this epoch so far.
        self.step = 0  # The batches of all epochs so far.
        self.gradient_state = accelerator.gradient_state
        self._accelerator = accelerator
        self._is_temporary = is_temporary
        self._is_just_loaded = False  # Whether the next `for` continues a saved pass.
        # A `break` moves the counters above on to the next pass. This keeps them as they were, so
        # that a checkpoint saved after the `break` resumes at that batch. Otherwise it is empty.
        self._counters_at_break: dict[str, int] = {}

        # With `batch_size=None` there is no batch sampler, and each index stands for a whole batch.
        self._is_batched = dataloader.batch_sampler is not None
        sampler = dataloader.batch_sampler if self._is_batched else dataloader.sampler
        if isinstance(sampler, BatchSamplerShard):  # Undo `prepare`: we divide the batches below.
            sampler = sampler.batch_sampler
        self._batch_sampler = sampler
        self._drop_last = getattr(sampler, "drop_last", False)
        samplers = [sampler, getattr(sampler, "sampler", None)]
        self._sampler_state = SamplerState([] if is_temporary else samplers, dataloader.dataset)

        # The batches are divided into shards, one for each process, unless a DistributedSampler has
        # done so. The processes take whole batches in turn or, with `split_batches`, part of each.
        should_divide = not (is_temporary or is_as_given) or isinstance(
            dataloader, DataLoaderAdapter
        )
        is_divided = any(getattr(each, "num_replicas", 1) > 1 for each in samplers)
        self._shards = accelerator.num_processes if should_divide and not is_divided else 1
        self._split_batches = self._shards > 1 and accelerator.split_batches
        self.is_whole = not (should_divide or is_divided)
        self.order_number = 0
        stays = is_as_given and getattr(dataloader, "device", None) is None
        self._moves_batches = not stays and accelerator.device.type != "cpu"

        # For `awaits_an_update`. An update is a step of any optimizer in this process, and
        # `_update_counts[None]` is the live count of them.
        self._update_counts = update_counts()
        self._updates_at_start: int | None = None  # Of this pass. None if it is a resumed one.
        self._updates_at_last_batch: int | None = None
        self._has_seen_an_update = False  # A validation loader sees none between its batches.

    def __getattr__(self, name: str) -> Any:
        """Return the DataLoader's attribute, such as its `dataset` or `sampler`."""
        return getattr(vars(self).get("dataloader"), name)

    def __len__(self) -> int:
        return len(self._own_sampler(0))

    @property
    def total_batch_size(self) -> int:
        """The samples in one step, on all processes together."""
        batches_per_step = 1 if self._split_batches else self._accelerator.num_processes
        return int(self._batch_sampler.batch_size) * batches_per_step

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. If that is the current epoch, keep the position in it."""
        self._counters_at_break = {}
        if epoch != self.epoch:
            self.epoch = epoch
            self.position = 0
            self.end_of_dataloader = False

    # Iteration in a custom training loop

    def __iter__(self) -> Iterator[Any]:
        """Start a new pass or, the first time after `load_state_dict`, continue the saved one."""
        # These two lines are outside the generator `_iterate`, so that they run even if no batch is
        # ever asked for, as when `zip` finds an earlier loader exhausted.
        self._abandon_pass()  # An earlier iterator may still be alive.
        self._is_just_loaded = False
        return self._iterate()

    def _abandon_pass(self) -> None:
        """Leave an unfinished pass, as after a `break`, so that the next `for` starts a new one.

        The loader moves on to the next epoch, unless this was a peek at the first batches. Until
        the next pass starts, `state_dict` still gives the position at which this one was left.
        """
        if self._is_just_loaded or not self.position:
            return
        counters = {} if self.end_of_dataloader else self._counters()
        has_trained = self._updates_at_start != self._update_counts[None]
        if not has_trained and (self.position == 1 or not self.end_of_dataloader):
            self.position = 0  # This was a peek, as with `next(iter(loader))` or `islice`.
        else:
            self.set_epoch(self.epoch + 1)
        self._counters_at_break = counters

    def _iterate(self) -> Iterator[Any]:
        """Yield the rest of the epoch on the device, and seed the generators for each batch."""
        device = self._accelerator.device
        processes = self._accelerator.num_processes
        epoch = self.epoch
        if self._counters_at_break.get("epoch") == epoch:  # Do not repeat the batches of a peek.
            self.seed += 1
        seed = derive_seed(self.seed, f"own/{epoch}")
        self._counters_at_break = {}
        self._updates_at_last_batch = None
        self._updates_at_start = None if self.position else self._update_counts[None]
        self._sampler_state.start_epoch(epoch, is_resumed=self.position > 0)

        # A batch's number, which gives its seeds, is counted over all processes.
        numbers = count(self.position * processes + self._accelerator.process_index, processes)
        remaining = islice(self._own_sampler(epoch), self.position, None)
        # The workers read `ahead` to prefetch, and the loop below follows them with `planned`.
        planned, ahead = tee(zip(remaining, numbers, strict=False))
        fetched = self._fetch(ahead, seed, in_order=self.dataloader.in_order)

        # `self.step` as this iterator left it. If they differ, another iterator has taken a batch.
        expected_step = self.step
        self.begin()  # Tells Accelerate that this is the active loader, until `end`.
        try:
            with borrowing_generators(device):
                # Look one batch ahead, since Accelerate has to know which batch is the last.
                for (_, number), following in pairwise(chain(planned, [None])):  # type: ignore[misc]
                    batch, _ = next(fetched)
                    self._advance(is_last=following is None)
                    expected_step = self.step
                    seed_generators(derive_seed(seed, "step", number), device)
                    yield to_device(batch, device) if self._moves_batches else batch
                    if self.step != expected_step:
                        raise UserError(
                            "Two loops are going through one resumable loader. Give each its own."
                        )
            self.set_epoch(epoch + 1)
        finally:
            if self.step == expected_step:  # Leave another iterator's pass alone.
                self._abandon_pass()
            self.end()

    def _advance(self, *, is_last: bool) -> None:
        """Count the batch that is about to be yielded, and note how many updates came before it."""
        updates = self._update_counts[None]
        # Has an optimizer stepped since the previous batch? None means that this is the first one.
        if self._updates_at_last_batch not in (None, updates):
            self._has_seen_an_update = True
        self._updates_at_last_batch = updates
        self.end_of_dataloader = is_last
        self.position += 1
        self.step += 1

    def awaits_an_update(self) -> bool:
        """Return whether the last batch may have left gradients that no optimizer has applied yet.

        If so, `save_state` looks for nonzero gradients, and refuses to save if it finds any.

        Within a pass, any loader may be a training loader. Between passes, one that has never seen
        an update between two of its batches is taken for a validation loader, and awaits none.
        """
        may_be_training = self.position > 0 or self._has_seen_an_update
        return may_be_training and self._updates_at_last_batch == self._update_counts[None]

    def _own_sampler(self, epoch: int) -> SeededSampler | BatchSamplerShard:
        """Return this process's batch sampler, which pads the last step as Accelerate's does."""
        sampler = self._seeded_sampler(epoch)
        if self._shards == 1:
            return sampler
        return BatchSamplerShard(
            sampler,
            num_processes=self._shards,
            process_index=self._accelerator.process_index,
            split_batches=self._split_batches,
            even_batches=self._accelerator.even_batches,
        )

    # Iteration in `train_one_epoch` and `evaluate`

    def global_batches(
        self, *, epoch: int = 0, start: int = 0, purpose: str = "train", step: int = 0
    ) -> Iterator[GlobalBatch]:
        """Yield an epoch from its batch `start` on. `step` is the number of the run's steps so far.

        The last step is not padded with duplicates: a process that runs short gets a filler.
        """
        tracks_position = purpose == "train" and not self._is_temporary
        if tracks_position:
            self.epoch = epoch
            self.position = start
            self._is_just_loaded = False
            self._counters_at_break = {}
            self._sampler_state.start_epoch(epoch, is_resumed=start > 0)
        # `step - start` is the step at which the epoch began, so a resume gets the same seed. After
        # a change of the batch size, `start` is rescaled and batch numbers may come up again. The
        # difference then changes too, which gives those numbers new seeds.
        seed = derive_seed(self.seed, f"{purpose}/{epoch}/{step - start}")

        batches, ahead = read_twice(self._plan_batches(epoch, start, seed))
        numbered_indices = (
            (micro.data, micro.number) for batch in ahead for micro in batch.micro_batches
        )
        fetched = self._fetch(numbered_indices, seed, counts=True)
        for position, batch in enumerate(batches, start + 1):
            if self._is_batched:
                fill_batch(batch, fetched, self._accelerator.num_processes)
            else:
                self._fill_unbatched(batch, fetched)
            if tracks_position:
                self.epoch = epoch  # A hook that iterates over this loader may have moved it on.
                self.position = position
                self.step += 1
            yield batch
        if tracks_position:
            self.epoch = epoch + 1
            self.position = 0

    def _plan_batches(self, epoch: int, start: int, seed: int) -> Iterator[GlobalBatch]:
        """Yield the global batches from `start` on, each with one micro-batch of indices.

        A "share" is one shard's indices for one step, and this process takes that of its shard.
        """
        processes = self._accelerator.num_processes
        rank = self._accelerator.process_index
        shard = rank % self._shards  # The rank, or 0 if this loader does not divide the batches.
        for position, shares in islice(enumerate(self._shares_by_step(epoch)), start, None):
            sizes = [len(share) if self._is_batched else 1 for share in shares]
            first_number = position * processes
            if shard < len(shares):
                micro = MicroBatch(shares[shard], sizes[shard], first_number + rank)
            else:  # The last step has no share for this process, so it gets a filler.
                micro = MicroBatch(shares[0], 0, first_number + rank)
            # With a single shard, the other processes are taken to have as many samples.
            samples = sum(sizes) * processes // self._shards
            yield GlobalBatch([micro], samples, first_number, seed)

    def _shares_by_step(self, epoch: int) -> Iterator[list[Any]]:
        """Yield, for each step, the indices of each shard. The last step may have fewer shares."""
        batches = iter(self._seeded_sampler(epoch))
        batches_per_step = 1 if self._split_batches else self._shards
        while shares := list(islice(batches, batches_per_step)):
            if self._split_batches:
                (indices,) = shares
                size = ceil_div(self._batch_sampler.batch_size, self._shards)
                shares = [indices[at : at + size] for at in range(0, len(indices), size)]
            if len(shares) == self._shards or not self._drop_last:
                yield shares

    def _fill_unbatched(self, batch: GlobalBatch, fetched: Iterator[tuple[Any, int]]) -> None:
        """Put the next fetched item into a batch, and count its rows: only now are they known."""
        (micro,) = batch.micro_batches
        micro.data, _ = next(fetched)
        if micro.samples:  # A filler keeps its 0.
            micro.samples = count_rows(micro.data)
        if self._shards > 1:
            batch.samples = int(all_reduce_sum(micro.samples))
        else:
            batch.samples = micro.samples * self._accelerator.num_processes

    # What both kinds of iteration use

    def _seeded_sampler(self, epoch: int) -> SeededSampler:
        """Return the batch sampler for an epoch, before it is divided among the processes."""
        seed = derive_seed(self.seed + self.order_number, f"order/{epoch}")
        return SeededSampler(self._batch_sampler, seed)

    def _fetch(
        self,
        numbered_indices: Iterable[tuple[Any, int]],
        seed: int,
        *,
        counts: bool = False,
        in_order: bool = True,
    ) -> Iterator[tuple[Any, int]]:
        """Fetch the batch of each (indices, batch number) pair, with the DataLoader's options."""
        loader = self.dataloader
        device = self._accelerator.device
        fetcher = Fetcher(
            loader.dataset,
            loader.collate_fn,
            device=CPU if loader.num_workers else device,
            progress=None,
            counts=counts,
            is_batched=self._is_batched,
        )
        tasks: Iterator[Task] = (
            (indices, derive_seed(seed, "fetch", number), {})
            for indices, number in numbered_indices
        )
        options = {name: getattr(loader, name) for name in _WORKER_OPTIONS}
        if loader.persistent_workers:
            options["idle_loaders"] = _IDLE_WORKERS.setdefault(loader, {}).setdefault(counts, [])
        return fetch_all(fetcher, tasks, loader.num_workers, device, in_order=in_order, **options)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's position. Call it on all processes, if the sampler keeps state."""
        counters = self._counters_at_break or self._counters()
        if counters["position"]:  # A resume will read the sampler again from the epoch's start.
            changes = self._sampler_state.at_epoch_start
        else:
            changes = self._sampler_state.changes()
        return {
            **counters,
            "layout": self._layout(),
            "is_at_end": self.end_of_dataloader,
            # One entry for each rank. Without changes, one serves all and saves the collective.
            "samplers": gather(changes) if changes else [{}],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a saved position, from which the next `for` continues."""
        for name in self._COUNTERS:
            setattr(self, name, state[name])
        self.end_of_dataloader = state["is_at_end"]
        self._is_just_loaded = True
        self._counters_at_break = {}
        by_rank = state["samplers"]
        self._sampler_state.load(by_rank[self._accelerator.process_index % len(by_rank)])
        if self.position and state["layout"] != self._layout():
            if not self.end_of_dataloader:
                raise UserError(
                    "The loader was saved in the middle of an epoch, on {} processes, with a batch "
                    "size of {} and {} samples. Resume it in the same way, or from the end of an "
                    "epoch.".format(*state["layout"])
                )
            self.set_epoch(self.epoch + 1)

    def _counters(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in self._COUNTERS}

    def _layout(self) -> list[int | None]:
        """Return what `position` depends on: the processes, the batch size and the samples."""
        return [
            self._accelerator.num_processes,
            getattr(self._batch_sampler, "batch_size", None),
            len(self.dataset) if isinstance(self.dataset, Sized) else None,
        ]
