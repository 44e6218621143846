"""Loader processes that outlive a stop signal, so that the run can still be saved."""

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
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from trainlib.data.nested import map_nest
from trainlib.distributed.heap import return_large_blocks
from trainlib.distributed.processes import STOP_SIGNALS, end_with_parent
from trainlib.internals.loaders import end_workers_at_exit

_SLOW_IMPORTS = ("torch", "trainlib", "torchvision", "timm", "datasets", "transformers")


@cache
def _freeze_objects_in_forks() -> None:
    """Keep a worker from collecting its parent's pinned tensors, which would abort it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)


def _context() -> Any:
    """Choose how workers start: by a fork on Linux, unless the script has asked for another way.

    Python 3.14's default there is a fork server, which cannot be sent a lambda. Where workers would
    be spawned, as on macOS, such a server imports once and forks them.
    """
    method = multiprocessing.get_start_method()
    if sys.platform == "linux" and method == multiprocessing.get_all_start_methods()[0]:
        return "fork"
    if method == "fork" or os.name == "nt":
        return None
    ours = [name for name in sys.modules if name.startswith("trainlib.")]
    multiprocessing.set_forkserver_preload([*sys.modules.keys() & _SLOW_IMPORTS, *ours])
    multiprocessing.resource_tracker.ensure_running()  # Its start would unblock the signals.
    return multiprocessing.get_context("forkserver")


class Environment:
    """Unpickled, it sets the variables as they are here. A server has those of its own start.

    It also installs those of this process's import finders that ask to be `inherited_by_workers`.
    """

    def __reduce__(self) -> Any:
        finders = [each for each in sys.meta_path if hasattr(each, "inherited_by_workers")]
        return _set_environment, (dict(os.environ), finders)


def _set_environment(variables: dict[str, str], finders: list[MetaPathFinder]) -> None:
    sys.meta_path[:0] = finders
    os.environ.clear()
    os.environ.update(variables)


def _unchanged(batch: Any) -> Any:
    return batch


class _ToBePinned:
    """The loader's thread calls `pin_memory`. By itself, it would not look inside a dataclass."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def pin_memory(self) -> Any:
        return map_nest(_pinned, self._batch)


def _pinned(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf
    if leaf.layout != torch.strided or not leaf.is_cpu:
        return leaf
    return (leaf.contiguous() if 0 in leaf.stride() else leaf).pin_memory()  # Expanded ones fail.


def _mask_signals(*, blocked: bool) -> None:
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK if blocked else signal.SIG_UNBLOCK, STOP_SIGNALS)


def _start_worker(users_own: Callable[[int], None] | None, number: int) -> None:
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    _mask_signals(blocked=False)
    end_with_parent()
    return_large_blocks()
    info: Any = get_worker_info()  # User code expects its own dataset there, and not our fetcher.
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users_own is not None:
        users_own(number)


class _Tasks:
    """A sampler that is given new tasks for each pass, since a DataLoader keeps its sampler."""

    source: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self.source)


def _started(loader: DataLoader[Any]) -> Any:
    try:
        return iter(loader)
    except ValueError as error:  # On Linux, a fork server takes at most about 250 tensors.
        if "too many fds" not in str(error):
            raise
        loader.multiprocessing_context = "spawn"
        return iter(loader)


def fetch_in_workers(
    fetcher: Any,
    tasks: Iterable[Any],
    count: int,
    *,
    pin_memory: bool,
    idle: list[DataLoader[Any]] | None = None,
    **options: Any,
) -> Iterator[Any]:
    """Compute `fetcher[task]` ahead of time in other processes, and yield the results.

    The workers are new at each call, so they have the dataset as it is now. Given a list as `idle`,
    they are persistent, and wait in it for the next call.
    """
    tasks = iter(tasks)
    first = next(tasks, None)
    if first is None:
        return
    options["multiprocessing_context"] = options.get("multiprocessing_context") or _context()
    loader: Any
    if idle:
        loader = idle.pop()
    else:
        loader = DataLoader(
            fetcher,
            batch_size=None,
            sampler=_Tasks(),
            collate_fn=_ToBePinned if pin_memory else _unchanged,
            num_workers=count,
            pin_memory=pin_memory,
            worker_init_fn=partial(_start_worker, options.pop("worker_init_fn", None)),
            generator=torch.Generator().manual_seed(first[1]),  # It gives the workers' seeds.
            persistent_workers=idle is not None,
            **options,
        )
    loader.sampler.source = chain([first], tasks)
    _freeze_objects_in_forks()
    _mask_signals(blocked=True)  # Inherited: it covers the workers until they are set up.
    try:
        iterator = _started(loader)
    finally:
        _mask_signals(blocked=False)
    # At exit, multiprocessing sends the workers SIGTERM and waits, and they ignore that signal.
    end_workers = end_workers_at_exit(weakref.ref(iterator))
    atexit.register(end_workers)
    unregister = atexit.unregister  # An iterator that lives until exit outlives our globals.
    try:
        yield from iterator
    finally:
        if idle is None:
            end_workers()
            unregister(end_workers)
        else:
            del loader.sampler.source  # It would keep the owner of `idle` alive.
            idle.append(loader)
