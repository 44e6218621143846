"""Keep two processes from saving their checkpoints to one folder."""

from collections import deque
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from trainlib.errors import UserError

# Not ".lock": train.py holds a lock of that name on its output folder, and may also save there.
_LOCK_FILE = ".checkpoints.lock"
# The locks that this process holds, each with its folder's inode and device. A lock takes a file
# descriptor, so a sweep over many folders drops its oldest locks, which releases them.
_held_locks: deque[tuple[tuple[int, ...], BaseFileLock]] = deque(maxlen=32)


def lock_folder(folder: Path) -> None:
    """Lock the folder for this process until it ends, or raise if another process has done so."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        inode_and_device = folder.stat()[1:3]  # Unlike its path, these survive a rename.
        if inode_and_device not in dict(_held_locks):
            lock = FileLock(folder / _LOCK_FILE, fallback_to_soft=False, thread_local=False)
            lock.acquire(timeout=0)
            _held_locks.append((inode_and_device, lock))
    except Timeout:
        raise UserError(
            f"Another run is writing to {folder}. End its process, or save to another folder."
        ) from None
    except OSError:
        pass  # Either this file system has no locks, or the save will report the same error.
