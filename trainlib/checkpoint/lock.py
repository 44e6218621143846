"""Keep two scripts from saving their checkpoints to one folder."""

from collections import deque
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from trainlib.errors import UserError

# Not the ".lock" of a run's folder, since a script may save there while its own `Run` holds that.
_LOCK = ".checkpoints.lock"
# Each lock takes a file descriptor, so a sweep drops its oldest ones, which releases them.
_held: deque[tuple[tuple[int, ...], BaseFileLock]] = deque(maxlen=32)


def lock_folder(folder: Path) -> None:
    """Lock the folder for this process until it ends, or raise if another process has done so."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        inode_and_device = folder.stat()[1:3]  # Unlike its path, these outlast a rename.
        if inode_and_device not in dict(_held):
            lock = FileLock(folder / _LOCK, fallback_to_soft=False, thread_local=False)
            lock.acquire(timeout=0)
            _held.append((inode_and_device, lock))
    except Timeout:
        raise UserError(
            f"Another run is writing to {folder}. End its process, or save to another folder."
        ) from None
    except OSError:
        pass  # This file system has no locks, or else the save is about to report the fault.
