"""A run's folder: its lock, its summary, and moving aside what would be overwritten."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trainlib.checkpoint.store import FORMAT_VERSION, check_version
from trainlib.config.schema import Source
from trainlib.distributed.collectives import on_each, on_main
from trainlib.distributed.launcher import is_main, world_size
from trainlib.errors import UserError

RESULTS = ("model.safetensors", "export")
OWN_ENTRIES = (
    *("checkpoints", "summary.json", "config.yaml", "train.log", "metrics.jsonl", "tensorboard"),
    *("best.safetensors", "analysis", "profile.json", *RESULTS),
)


class Claim:
    """The sole right to write to a folder. The system takes it back if the process dies."""

    def __init__(self, folder: Path, *, wait: float) -> None:
        self._folder, self._lock = folder, FileLock(folder / ".lock")
        try:
            self._made = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=wait)
        except Timeout:
            raise Busy(
                f"Another run is writing to {folder}. Stop it, or choose another --output_dir."
            ) from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {folder}: {error.strerror}. Choose another --output_dir."
            ) from None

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
        if is_used(found[number]) and read_summary(found[number]).get("name", name) == name
    }


def is_used(folder: Path) -> bool:
    return folder.is_file() or (folder.is_dir() and any(e.name[0] != "." for e in folder.iterdir()))


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty if there is none. Checkpoints hold all that a resume needs."""
    try:
        summary = dict(json.loads((folder / "summary.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    check_version(summary.get("format_version", 0), folder)
    return summary


def provenance(source: Source) -> dict[str, Any]:
    """What a summary says of the software and the command."""
    versions = {"python": sys.version.split()[0]}
    for package in ("trainlib", "torch", "accelerate", "datasets", "safetensors", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    commit, home = None, source.script.parent if source.script else Path()
    with suppress(OSError, subprocess.SubprocessError):
        git = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(
            git, cwd=home, capture_output=True, text=True, timeout=10
        ).stdout.strip()
    command = shlex.join([source.script.name if source.script else "train.py", *source.arguments])
    facts = {"format_version": FORMAT_VERSION, "name": source.name, "versions": versions}
    return facts | {"commit": commit or None, "command": command}
