"""Save a series of checkpoints while training continues."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from trainlib.checkpoint import store
from trainlib.checkpoint.files import write_file
from trainlib.checkpoint.resume_check import ResumeCheck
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
        check: It is told of each save, and its record is written after the checkpoint.
        keep: How many checkpoints to keep. None keeps all.
    """

    def __init__(
        self,
        folder: Path,
        objects: Mapping[str, Any],
        accelerator: Accelerator,
        writer: Writer,
        check: ResumeCheck,
        *,
        keep: int | None,
    ) -> None:
        self._folder = folder
        self._objects = objects
        self._accelerator = accelerator
        self._writer = writer
        self.check = check
        self._sharing = Sharing(objects.get("model"), keep)
        self._size = 0  # The bytes of the last checkpoint.
        self._reserve: list[Callable[[], None]] = []  # The writes that `save` has put off.
        self._keep = keep
        self._must_prune = True  # If all are kept, then only once: for what a kill has left.
        self.prune = partial(store.prune, folder, keep)  # For process 0.

    def save(
        self,
        step: int,
        extra: Any,
        *,
        best_id: str,
        when_written: Callable[[], None] = lambda: None,
        edit: Callable[[dict[str, Any]], None] | None = None,
        in_reserve: bool = False,
        is_last: bool = False,
    ) -> None:
        """Copy the objects' states, and start to write them as the checkpoint of this step.

        Args:
            step: The number in the checkpoint's name.
            extra: Plain values to save beside the objects.
            best_id: Any text that changes whenever the object "best" does. While it stays the
                same, the best weights can be a hard link to an earlier checkpoint's file.
            when_written: Called by the writer's thread once the checkpoint is complete.
            edit: As for `Snapshot`.
            in_reserve: Only keep the copy, until `write_reserve` or the next save.
            is_last: No step follows, so a CPU waits for the write instead of making a copy.
        """
        # The copies reuse the memory of the last ones, so those must be on the disk first.
        self._reserve = []
        on_main(partial(self._writer.wait, "checkpoint"))
        path = self._folder / store.checkpoint_name(step)
        # Tied weights are written once, and unchanged frozen or best weights become hard links.
        share = partial(self._sharing.take_out, path, best_id=best_id) if is_main() else None
        # A GPU's tensors must be copied in any case, and the writer has the memory for that.
        waits = is_last and self._accelerator.device.type == "cpu"
        copy = None if waits else self._writer.copy
        snapshot = Snapshot(path, self._objects, self._accelerator, extra, copy, share, edit)
        self._size = snapshot.size
        self.check.after_save(step)

        def write() -> None:
            snapshot.write()
            if self._must_prune:
                self.prune()
                self._must_prune = self._keep is not None
            when_written()

        if in_reserve:
            self._reserve.append(write)
        else:
            on_main(partial(self._writer.submit, "checkpoint", write, self._size))
        if waits:
            self.wait()

    def after_update(self) -> None:
        """If this update follows a save, record it. If it follows a resume, compare it."""
        if self.check.saved_step is None:
            return
        record = self.check.after_update()
        if record is None:
            return
        write = partial(write_file, self.check.file, record)
        if self._reserve:
            self._reserve.append(write)
        else:  # It queues behind the checkpoint, so training waits for it only if that is small.
            on_main(partial(self._writer.submit, "record", write, self._size))

    def write_reserve(self) -> None:
        """Write what is in reserve. Unlike the other methods, it needs no other process."""
        self._writer.wait()
        while self._reserve and is_main():
            self._reserve.pop(0)()

    def wait(self) -> None:
        """Return once everything is on the disk."""
        on_main(self._writer.wait)
