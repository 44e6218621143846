"""The progress of a run of train.py, through which the run reaches the script's hooks."""

from collections.abc import Callable
from typing import Any

from trainlib.loop.hooks import Hooks
from trainlib.loop.progress import Progress


class RunProgress(Progress):
    """A `Progress` that adds a run's own hooks to any `Hooks` that it is used with.

    A script may make its `Hooks` itself and never show them to its `Run`, but both have this.
    """

    run_hooks: Callable[[Hooks], None] | None = None  # Adds them. An open `Run` sets it.

    def add_hooks(self, hooks: Hooks) -> bool:
        """Add the run's hooks, and return False if no run is open yet."""
        if self.run_hooks is None:
            return False
        self.run_hooks(hooks)
        return True

    def __getstate__(self) -> dict[str, Any]:
        """Leave the run out, since a dataset may take its progress along to a worker."""
        return vars(self) | {"run_hooks": None}
