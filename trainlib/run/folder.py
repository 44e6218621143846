"""A run's folder: its name, its lock, and `replaced/` for what a launch would overwrite."""

import errno
import logging
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from trainlib.checkpoint.files import write_file, writing
from trainlib.checkpoint.store import by_step
from trainlib.config.fields import flatten, to_plain
from trainlib.config.schema import Config
from trainlib.distributed.collectives import on_each, on_main
from trainlib.distributed.processes import is_main, world_size
from trainlib.errors import UserError, name_some
from trainlib.run.summary import read_record

log = logging.getLogger("trainlib")

_LOCK, _MARK = ".lock", ".writer"
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
# The run adds its own entries to these. They can be links, and can hold the user's files too.
_SHARED_FOLDERS = ("checkpoints", "analysis", "tensorboard")
_ONGOING = ("summary.json", "train.log", "metrics.jsonl", "best.safetensors", "profile.json")


class Claim:
    """The sole right to write to a folder. The system takes it back if the process dies."""

    def __init__(self, folder: Path, *, wait: float) -> None:
        self._folder = folder
        try:
            self._made = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            if (folder / _LOCK).is_symlink():
                (folder / _LOCK).unlink()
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
    found = {}
    for folder in Path("runs").glob("*"):
        match = re.fullmatch(rf"{re.escape(name)}(?:-(\d+))?", folder.name)
        # The name is checked, since runs/net-2 may as well be the first run of a config net-2.yaml.
        if match and is_used(folder) and read_record(folder).get("name", name) == name:
            found[int(match[1] or 1)] = folder
    return dict(sorted(found.items(), reverse=True))


def is_used(folder: Path) -> bool:
    return folder.is_file() or (folder.is_dir() and any(e.name[0] != "." for e in folder.iterdir()))


def final_results(folder: Path) -> list[Path]:
    return [folder / "model.safetensors", folder / "export"]


def scores(folder: Path) -> list[Path]:
    """What modes eval and predict have made from the run's weights."""
    notes = [*folder.glob("eval-*.json"), *folder.glob("predictions-*.json")]
    figures = list(filter(_begins_as_ours, notes))
    rows = list(folder.glob("predictions-*.jsonl"))
    folders = [file.with_suffix("") for file in rows if file.with_suffix("").is_dir()]
    return sorted([*figures, *rows, *folders])


def _begins_as_ours(file: Path) -> bool:
    return file.is_file() and file.read_bytes().startswith(b'{\n  "weights": ')


def after_step(folder: Path, step: int) -> list[Path]:
    """The later checkpoints and analyses, the newest first."""
    entries = (by_step(folder / kind).items() for kind in ("checkpoints", "analysis"))
    return [path for each in entries for at, path in reversed(each) if at > step]


def everything_of_a_run(folder: Path) -> list[Path]:
    files = [folder / name for name in _ONGOING]
    events = sorted(folder.glob("tensorboard/events.out.tfevents.*"))
    return [*files, *final_results(folder), *scores(folder), *events, *after_step(folder, -1)]


class Aside:
    """The next of the folders replaced/1, replaced/2, ... of a run."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._names = folder, list[str]()
        # What no run has left there is the user's, so that is named at any log level.
        self._level = logging.INFO if read_record(folder) else logging.WARNING
        homes = [folder, *(folder / name for name in _SHARED_FOLDERS)]
        # A link could lead anywhere, so beside one the folders are replaced-1, replaced-2, ...
        is_linked = any((home / "replaced").is_symlink() for home in homes)
        for number in count(1):
            self._within = f"replaced-{number}" if is_linked else f"replaced/{number}"
            if not any(os.path.lexists(home / self._within) for home in homes):
                break

    def move(self, *paths: Path) -> None:
        for path in paths:
            if not os.path.lexists(path):
                continue
            name = path.relative_to(self._folder)
            target = self._folder / self._within / name
            if path.parent != self._folder and path.parent.is_symlink():  # Stay on that disk.
                target = path.parent / self._within / path.name
                self._names.append(f"{name} (to {target.parent})")
            else:
                self._names.append(str(name))
            with writing(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, target)

    def copy(self, *files: Path) -> None:
        for file in filter(Path.is_file, files):
            write_file(self._folder / self._within / file.name, file.read_bytes())
            self._names.append(file.name)

    def tell(self) -> None:
        if self._names:
            log.log(
                self._level,
                f"What this launch would have overwritten is now in "
                f"{self._folder / self._within}: {name_some(self._names, 20)}.",
            )


def check_links(folder: Path, record: Mapping[str, Any]) -> None:
    """With its checkpoints out of reach, a run would start over. A copy would prune another's."""
    for path in (folder / name for name in _SHARED_FOLDERS):
        if path.is_symlink() and not path.exists():
            raise UserError(
                f"{path} is a link to {path.readlink()}, which does not exist. Mount or make that "
                "folder, or remove the link."
            )
    own, recorded = folder / "checkpoints", Path(record.get("folder", folder))
    if recorded.resolve() == folder.resolve():
        return
    # The original may have been renamed since. Its link is then older than that of a copy.
    for other in recorded.parent.glob("*/checkpoints"):
        is_older = own.is_symlink() and other.lstat().st_ctime < own.lstat().st_ctime
        if other.resolve() == own.resolve() and (other.parent == recorded or is_older):
            raise UserError(
                f"{own} leads to the checkpoints of the run in {other.parent}, and this one would "
                "write among them. Replace the link with a copy of them."
            )


def check_inputs(cfg: Config, folder: Path, in_the_way: list[Path], *, is_new: bool) -> None:
    """Refuse a command that reads any of these, since it could not be run a second time."""
    inputs = flatten(to_plain(cfg)) | {"--config": [str(file) for file in cfg.source.files]}
    for key in ("output_dir", "resume", "eval.weights"):
        del inputs[key]
    if not is_new:
        del inputs["init_from"]
    taken = {place for path in in_the_way if path.exists() for place in _places(path)}
    for key, value in inputs.items():
        for text in value if isinstance(value, list) else [value]:
            if not is_a_path(text):
                continue
            places = _places(Path(text).expanduser())
            clashes = any(taken & {place, *place.parents} for place in places)
            if key == "init_from":  # Given a folder, it takes the weights inside.
                clashes |= any(places & _places(p) for p in (folder, folder / "checkpoints"))
            if clashes:
                raise UserError(
                    f"A run in {folder} would move {key} ({text}) aside, to write its own "
                    "files. Choose another --output_dir."
                )


def is_a_path(value: object) -> bool:
    """A setting can hold any text, and pathlib raises for some."""
    return isinstance(value, str) and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111


def _places(path: Path) -> set[Path]:
    """Where it stands, and if it is a link, where that leads."""
    return {path.absolute().parent.resolve() / path.name, path.resolve()}
