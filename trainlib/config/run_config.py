"""The resolved config in a run's folder, and how it is told from one that the user has written."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from trainlib.config.fields import escape, to_yaml

_USUAL, _BESIDE_THE_USERS = "config.yaml", "config.resolved.yaml"
CONFIG_NAMES = (_BESIDE_THE_USERS, _USUAL)
_IN_EVERY_RESOLVED = {"recipe", "mode", "output_dir", "resume", "init_from", "analyze", "log"}


def _first_line(rest: bytes) -> bytes:
    checksum = hashlib.sha256(rest).hexdigest()[:8]
    return f"# trainlib writes this file at each launch, unless you edit it. {checksum}\n".encode()


def as_file(resolved: dict[str, Any]) -> bytes:
    rest = to_yaml(resolved).encode(errors="backslashreplace")
    return _first_line(rest) + rest


def is_as_written(file: Path) -> bool:
    """Whether the file is there, with the content that trainlib gave it."""
    first, newline, rest = (file.read_bytes() if file.is_file() else b"").partition(b"\n")
    return first + newline == _first_line(rest)


def belongs_to_the_user(file: Path) -> bool:
    """Whether they wrote or edited it. The first release's files have no checksum."""
    if not file.is_file() or is_as_written(file):
        return False
    content = file.read_bytes()
    try:
        values = yaml.safe_load(content)
    except yaml.YAMLError:
        return b"\0" not in content  # A mistake of theirs, or damage.
    if not isinstance(values, dict) or not values.keys() >= _IN_EVERY_RESOLVED:
        return bool(content)
    return b"#" in content


def place_for_config(folder: Path, files_read: list[Path]) -> Path | None:
    """Where the resolved config goes, so that the user's own stays as it is."""
    read = [file.resolve() for file in files_read]

    def must_stay(file: Path) -> bool:
        return file.resolve() in read and not is_as_written(file)

    usual, other = folder / _USUAL, folder / _BESIDE_THE_USERS
    if not (other.exists() or belongs_to_the_user(usual) or must_stay(usual)):
        return usual
    return None if must_stay(other) else other


def find_config(folder: Path) -> Path | None:
    return next((folder / name for name in CONFIG_NAMES if (folder / name).is_file()), None)


def is_run_folder(folder: Path) -> bool:
    return (folder / "summary.json").is_file() or any(folder.glob("checkpoints/step-*"))


def follow_the_run(file: Path, values: dict[str, Any]) -> None:
    """A run's own config means the folder that it lies in, also once that is copied or moved."""
    is_resolved = file.name in CONFIG_NAMES and values.keys() >= _IN_EVERY_RESOLVED
    if not is_resolved or not is_run_folder(file.parent):
        return
    as_written = values["output_dir"]
    if not is_as_written(file):  # The user may have chosen another folder.
        with suppress(OSError, ValueError, KeyError, TypeError):
            as_written = json.loads((file.parent / "summary.json").read_bytes())["folder"]
    if values["output_dir"] == as_written:
        values["output_dir"] = escape(str(file.parent))
