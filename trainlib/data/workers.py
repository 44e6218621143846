"""Loader workers that survive a stop signal, so that the run can still be saved."""

import atexit
import gc
import multiprocessing.resource_tracker
import os
import signal
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from importlib.abc import MetaPathFinder
from itertools import chain
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from trainlib.data.nested import map_nest
from trainlib.distributed.heap import return_large_blocks
from trainlib.distributed.processes import STOP_SIGNALS, end_with_parent, wait_for_gloo, world_size
from trainlib.internals.loaders import end_workers_at_exit

_SLOW_IMPORTS = ("torch", "trainlib", "torchvision", "timm", "datasets", "transformers")


@cache
def _freeze_objects_in_forks() -> None:
    """Keep a forked worker from garbage-collecting its parent's pinned tensors, which aborts it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)


def _default_context() -> BaseContext | str | None:
    """Return the `multiprocessing_context` for workers, or None to leave the choice to Python."""
    method = multiprocessing.get_start_method()
    default_method = multiprocessing.get_all_start_methods()[0]
    if sys.platform == "linux" and method == default_method:
        return "fork"  # Python 3.14's default is a fork server, which cannot be sent a lambda.
    if method == "fork" or os.name == "nt":  # Windows can only spawn.
        return None

    # Use a fork server in place of spawning, as on macOS, so that slow imports happen only once.
    our_modules = [name for name in sys.modules if name.startswith("trainlib.")]
    multiprocessing.set_forkserver_preload([*sys.modules.keys() & _SLOW_IMPORTS, *our_modules])
    # Starting the resource tracker unblocks the stop signals. So start it now, before
    # `_start_workers` blocks them.
    multiprocessing.resource_tracker.ensure_running()
    return multiprocessing.get_context("forkserver")


class Environment:
    """Gives this process's environment to the worker that unpickles it.

    A worker from a fork server would otherwise have the environment variables of the server's
    start. It also gets the import finders that are marked as `inherited_by_workers`.
    """

    def __reduce__(self) -> tuple[Callable[..., None], tuple[object, ...]]:
        finders = [each for each in sys.meta_path if hasattr(each, "inherited_by_workers")]
        return _set_environment, (dict(os.environ), finders)


def _set_environment(variables: dict[str, str], finders: list[MetaPathFinder]) -> None:
    sys.meta_path[:0] = finders
    os.environ.clear()
    os.environ.update(variables)


def _unchanged(batch: Any) -> Any:
    """Return the batch as it is. torch's default would convert its NumPy arrays to tensors."""
    return batch


class _ToBePinned:
    """Wraps a batch for the DataLoader's pinning thread, which calls `pin_memory` on it.

    By itself, that thread would not look inside a dataclass.
    """

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def pin_memory(self) -> Any:
        return map_nest(_pin_leaf, self._batch)


def _pin_leaf(leaf: Any) -> Any:
    """Return a leaf of a batch in pinned memory, or unchanged if it cannot be pinned."""
    if not isinstance(leaf, torch.Tensor):
        return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf
    if leaf.layout != torch.strided or not leaf.is_cpu:
        return leaf
    if 0 in leaf.stride():  # An expanded tensor cannot be pinned.
        leaf = leaf.contiguous()
    return leaf.pin_memory()


def _mask_signals(*, blocked: bool) -> None:
    """Block or unblock the stop signals, on systems that can."""
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK if blocked else signal.SIG_UNBLOCK, STOP_SIGNALS)


def _init_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Set up a new worker to ignore stop signals, and then call the user's `worker_init_fn`."""
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    _mask_signals(blocked=False)  # `_start_workers` blocked them until they could be ignored.
    end_with_parent()
    return_large_blocks()  # Otherwise freed batches fragment the heap, and it keeps growing.
    # `info.dataset` is our `Fetcher`. User code expects its own dataset there, which that holds.
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # The info is read-only.
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


class _TaskSampler:
    """A sampler that is given new tasks for each pass, since a DataLoader keeps its sampler."""

    source: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self.source)


def _start_workers(loader: DataLoader[Any]) -> Iterator[Any]:
    """Return `iter(loader)`, whose workers start with the stop signals blocked."""
    _freeze_objects_in_forks()
    if world_size() > 1:
        wait_for_gloo(0.001)
    _mask_signals(blocked=True)  # The workers inherit the mask, and lift it in `_init_worker`.
    try:
        return iter(loader)
    except ValueError as error:  # On Linux, a fork server takes at most about 250 tensors.
        if "too many fds" not in str(error):
            raise
        loader.multiprocessing_context = "spawn"
        return iter(loader)
    finally:
        _mask_signals(blocked=False)


def fetch_in_workers(
    fetcher: Any,
    tasks: Iterable[tuple[Any, int, dict[str, Any]]],
    num_workers: int,
    device: torch.device,
    *,
    pin_memory: bool = True,
    idle_loaders: list[DataLoader[Any]] | None = None,
    worker_init_fn: Callable[[int], None] | None = None,
    multiprocessing_context: BaseContext | None = None,
    **options: Any,
) -> Iterator[tuple[Any, int]]:
    """Yield `fetcher[task]` for each task, computed ahead of time by a DataLoader's workers.

    By default the workers are new at each call, so they have the dataset as it is now. Given a list
    as `idle_loaders`, they are persistent: their DataLoader waits in that list for the next call.
    Batches are pinned only for a CUDA `device`. The other options are passed to the DataLoader.
    """
    tasks = iter(tasks)
    first_task = next(tasks, None)
    if first_task is None:
        return
    _, seed, _ = first_task
    pin_memory = pin_memory and device.type == "cuda"
    loader: Any
    if idle_loaders:
        loader = idle_loaders.pop()
    else:
        loader = DataLoader(
            fetcher,
            batch_size=None,
            sampler=_TaskSampler(),
            collate_fn=_ToBePinned if pin_memory else _unchanged,
            num_workers=num_workers,
            pin_memory=pin_memory,
            worker_init_fn=partial(_init_worker, worker_init_fn),
            multiprocessing_context=multiprocessing_context or _default_context(),
            generator=torch.Generator().manual_seed(seed),  # It gives the workers' seeds.
            persistent_workers=idle_loaders is not None,
            **options,
        )
    loader.sampler.source = chain([first_task], tasks)
    iterator = _start_workers(loader)
    # At exit, multiprocessing sends the workers SIGTERM and waits, and they ignore that signal.
    end_workers = end_workers_at_exit(weakref.ref(iterator))
    atexit.register(end_workers)
    unregister = atexit.unregister  # An iterator that lives until exit outlives our globals.
    try:
        yield from iterator
    finally:
        if idle_loaders is None:
            end_workers()
            unregister(end_workers)
        else:
            del loader.sampler.source  # The tasks would keep the user's DataLoader alive.
            idle_loaders.append(loader)
