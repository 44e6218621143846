"""Private parts of torch's DataLoader."""

from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Any


def end_workers_at_exit(reference: Callable[[], Any]) -> Callable[[], Any]:
    """Return a function that ends the workers of the DataLoader iterator behind a weak reference.

    The function is also registered with multiprocessing, which calls it when a process that it has
    started ends. In such a process, atexit does not run.
    """

    def end_workers(_queues: object) -> None:
        iterator = reference()
        if iterator is not None:
            iterator._shutdown_workers()

    # The queues are held here. Collected in one cycle with the iterator, they would close first,
    # and the workers would never be told to end.
    return Finalize(None, end_workers, (reference()._index_queues,), exitpriority=100)
