"""A run's folder: its name and its lock."""

import errno
import os
import re
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from trainlib.distributed.collectives import on_each, on_main
from trainlib.distributed.launcher import is_main, world_size
from trainlib.errors import UserError
from trainlib.run.summary import read_record

_LOCK, _MARK = ".lock", ".writer"
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)


class Claim:
    """The sole right to write to a folder. The system takes it back if the process dies."""

    def __init__(self, folder: Path, *, wait: float) -> None:
        self._folder = folder
        try:
            self._made = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            self._lock = _lock(folder, wait)
        except Timeout as busy:
            message = f"Another run is writing to {folder}. Stop it, or use another --output_dir."
            if busy.lock_file.endswith(_MARK):
                message += f" If that run was killed, delete {busy.lock_file}."
            raise Busy(message) from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {folder}: {error.strerror}. Choose another --output_dir."
            ) from None

    def release(self) -> None:
        """A folder that was made for the claim and never used goes too."""
        with suppress(OSError):
            if self._made and {entry.name for entry in self._folder.iterdir()} <= {_LOCK, _MARK}:
                for name in (_LOCK, _MARK):
                    (self._folder / name).unlink(missing_ok=True)
                for path in self._made:
                    path.rmdir()
        self._lock.release()


def _lock(folder: Path, wait: float) -> BaseFileLock:
    """Where the file system has no locks, a file names the process that writes.

    That file outlives a kill, and only a launch on the same machine can see that it is stale.
    """
    try:
        lock: BaseFileLock = FileLock(folder / _LOCK, fallback_to_soft=False)
        lock.acquire(timeout=wait)
    except OSError as error:
        if error.errno not in _NO_LOCKS_HERE:
            raise
        (lock := SoftFileLock(folder / _MARK)).acquire(timeout=wait)
    return lock


class Busy(UserError):
    pass


def check_shared(folder: Path) -> None:
    """On several machines, all must see the one folder. Call it on all processes."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", world_size())) == world_size():
        return
    mark = folder / on_main(lambda: f".seen-{uuid.uuid4().hex}")

    def look() -> None:
        for _ in range(50):  # A network file system takes its time.
            with suppress(OSError):
                if mark in folder.iterdir():
                    return
            time.sleep(0.2)
        raise UserError(
            f"{folder} is not the same folder on {socket.gethostname()} as on the first machine. "
            "Choose an --output_dir on a file system that all machines share."
        )

    try:
        on_main(mark.touch)
        on_each(look)
    finally:
        if is_main():
            mark.unlink(missing_ok=True)


def numbered(name: str, number: int) -> Path:
    return Path("runs") / (name if number == 1 else f"{name}-{number}")


def runs_named(name: str) -> dict[int, Path]:
    """The runs among runs/<name>, runs/<name>-2, ..., newest first."""
    folders = list(Path("runs").iterdir()) if Path("runs").is_dir() else []
    matches = [re.fullmatch(rf"{re.escape(name)}(?:-(\d+))?", folder.name) for folder in folders]
    found = {int(m[1] or 1): folder for m, folder in zip(matches, folders, strict=True) if m}
    # The name is checked, since runs/net-2 may as well be the first run of a config net-2.yaml.
    return {
        number: found[number]
        for number in sorted(found, reverse=True)
        if is_used(found[number]) and read_record(found[number]).get("name", name) == name
    }


def is_used(folder: Path) -> bool:
    return folder.is_file() or (folder.is_dir() and any(e.name[0] != "." for e in folder.iterdir()))
