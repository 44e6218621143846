"""Save a series of checkpoints while training continues."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from trainlib.checkpoint import store
from trainlib.checkpoint.sharing import Sharing
from trainlib.checkpoint.state import Snapshot
from trainlib.checkpoint.writer import Writer
from trainlib.distributed.collectives import on_main
from trainlib.distributed.processes import is_main


class Checkpointer:
    """Writes `folder/step-N` in the background, and keeps the newest `keep` checkpoints.

    Call its methods on all processes. If a write fails, the next call raises the error.

    Args:
        folder: The folder that holds the checkpoints.
        objects: Anything with a `state_dict`, by name.
        accelerator: The `Accelerator` of this process.
        writer: The thread that writes. Its owner may give it other files too.
        keep: How many checkpoints to keep. None keeps all.
    """

    def __init__(
        self,
        folder: Path,
        objects: Mapping[str, Any],
        accelerator: Accelerator,
        writer: Writer,
        *,
        keep: int | None,
    ) -> None:
        self._folder = folder
        self._objects = objects
        self._accelerator = accelerator
        self._writer = writer
        self._sharing = Sharing(objects.get("model"), keep)
        self.prune = partial(store.prune, folder, keep)  # For process 0.

    def save(
        self, step: int, extra: Any, *, best_id: str, when_written: Callable[[], None]
    ) -> None:
        """Copy the objects' states, and start to write them as the checkpoint of this step.

        Args:
            step: The number in the checkpoint's name.
            extra: Plain values to save beside the objects.
            best_id: Any text that changes whenever the object "best" does. While it stays the
                same, the best weights can be a hard link to an earlier checkpoint's file.
            when_written: Called by the writer's thread once the checkpoint is complete.
        """
        # The copies reuse the memory of the last ones, so those must be on the disk first.
        on_main(partial(self._writer.wait, "checkpoint"))
        path = self._folder / store.checkpoint_name(step)
        # Tied weights are written once, and unchanged frozen or best weights become hard links.
        share = partial(self._sharing.take_out, path, best_id=best_id) if is_main() else None
        snapshot = Snapshot(path, self._objects, self._accelerator, extra, self._writer.copy, share)

        def write() -> None:
            snapshot.write()
            self.prune()
            when_written()

        on_main(partial(self._writer.submit, "checkpoint", write, snapshot.size))

    def wait(self) -> None:
        """Return once everything is on the disk."""
        on_main(self._writer.wait)
