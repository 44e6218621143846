"""A run's folder: its name and its lock."""

import errno
import logging
import os
import re
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trainlib.distributed.collectives import on_each, on_main
from trainlib.distributed.launcher import is_main, world_size
from trainlib.errors import UserError
from trainlib.run.summary import read_record

log = logging.getLogger("trainlib")

_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)


class Claim:
    """The sole right to write to a folder. The system takes it back if the process dies."""

    def __init__(self, folder: Path, *, wait: float) -> None:
        # In place of a real lock, filelock would leave a file that outlives a kill.
        self._folder, self._lock = folder, FileLock(folder / ".lock", fallback_to_soft=False)
        try:
            self._made = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=wait)
        except Timeout:
            raise Busy(
                f"Another run is writing to {folder}. Stop it, or choose another --output_dir."
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS_HERE:
                raise UserError(
                    f"Cannot write to {folder}: {error.strerror}. Choose another --output_dir."
                ) from None
            if not wait and not self._made:  # Another launch may have just taken this number.
                raise Busy(f"Another run has made {folder}.") from None
            log.warning(
                f"This file system cannot lock {folder / '.lock'} ({error.strerror}). "
                "See to it yourself that only one run writes to that folder."
            )

    def release(self) -> None:
        """A folder that was made for the claim and never used goes too."""
        with suppress(OSError):
            if self._made and {entry.name for entry in self._folder.iterdir()} <= {".lock"}:
                (self._folder / ".lock").unlink(missing_ok=True)
                for path in self._made:
                    path.rmdir()
        self._lock.release()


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
