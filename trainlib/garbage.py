"""Spare Python's garbage collector the work on torch's objects, which live as long as it does."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_last_run_raised = False


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Put off collections during a large import, where they find nothing and take a sixth of it."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def freeing_memory() -> Iterator[None]:
    """Collect the garbage of the run in this block, so that the next run has its memory.

    A model, its optimizer and the hooks refer to each other, so only a collection frees them.
    Python would put that off for many runs, since it counts objects and not bytes.
    """
    global _last_run_raised
    if _last_run_raised:  # Its traceback held on to everything until the caller was done with it.
        gc.collect()
    # What exists by now is frozen and so passed over: the collection then takes milliseconds.
    is_ours_to_freeze = not gc.get_freeze_count()
    if is_ours_to_freeze:
        gc.freeze()
    _last_run_raised = True  # Until it has returned.
    try:
        yield
        _last_run_raised = False
        gc.collect()
    finally:
        if is_ours_to_freeze:
            gc.unfreeze()
