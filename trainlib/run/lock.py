"""Make sure that one launch alone writes to a run's folder, and that all its machines see it."""

import errno
import os
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from trainlib.distributed.collectives import on_each, on_main
from trainlib.distributed.processes import is_main, world_size
from trainlib.errors import UserError

_LOCK_FILE = ".lock"
_SOFT_LOCK_FILE = ".writer"
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)


class FolderInUse(UserError):
    """Another launch holds the folder's lock."""


class FolderLock:
    """Creates a folder and locks it, waiting up to `wait` seconds for another launch to end."""

    def __init__(self, folder: Path, *, wait: float) -> None:
        self._folder = folder
        try:
            self._created = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            if (folder / _LOCK_FILE).is_symlink():  # Locking would write to the link's target.
                (folder / _LOCK_FILE).unlink()
            self._lock = _acquire(folder, wait)
        except Timeout as error:
            message = f"Another run is writing to {folder}. Stop it, or use another --output_dir."
            if error.lock_file.endswith(_SOFT_LOCK_FILE):
                message += f" If that run was killed, delete {error.lock_file}."
            raise FolderInUse(message) from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {folder}: {error.strerror}. Choose another --output_dir."
            ) from None

    def release(self) -> None:
        """Unlock the folder. If it was created for this lock and is still empty, remove it."""
        with suppress(OSError):
            names = {entry.name for entry in self._folder.iterdir()}
            if self._created and names <= {_LOCK_FILE, _SOFT_LOCK_FILE}:
                for name in names:
                    (self._folder / name).unlink()
                for path in self._created:
                    path.rmdir()
        self._lock.release()


def _acquire(folder: Path, wait: float) -> BaseFileLock:
    """Take the system's lock, which ends with the process, or else a file that names the process.

    Such a file outlives a kill, and only a launch on the same machine can see that it is stale.
    """
    try:
        lock: BaseFileLock = FileLock(folder / _LOCK_FILE, fallback_to_soft=False)
        lock.acquire(timeout=wait)
    except OSError as error:
        if error.errno not in _NO_LOCKS_HERE:
            raise
        lock = SoftFileLock(folder / _SOFT_LOCK_FILE)
        lock.acquire(timeout=wait)
    return lock


def check_folder_is_shared(folder: Path) -> None:
    """Raise unless every machine sees a file that the first writes. Call it on all processes."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", world_size())) == world_size():
        return
    marker = folder / on_main(lambda: f".seen-{uuid.uuid4().hex}")

    def wait_for_marker() -> None:
        for _ in range(50):  # A network file system takes its time.
            with suppress(OSError):
                if marker in folder.iterdir():
                    return
            time.sleep(0.2)
        raise UserError(
            f"{folder} is not the same folder on {socket.gethostname()} as on the first machine. "
            "Choose an --output_dir on a file system that all machines share."
        )

    try:
        on_main(marker.touch)
        on_each(wait_for_marker)
    finally:
        if is_main():
            marker.unlink(missing_ok=True)
