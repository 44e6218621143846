"""Write files so that a kill, or a power cut, leaves the old version or the new one."""

import errno
import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

from trainlib.errors import RunError

log = logging.getLogger("trainlib")
_warn_once = cache(log.warning)

_DISK_ERRORS = ("ENOSPC", "EDQUOT", "EFBIG", "EROFS", "EIO", "EACCES", "EPERM", "ENOTDIR", "EEXIST")
# We delete what has this suffix, so it must be one that no user would choose.
_BACKUP_SUFFIX = "trainlib-old"
# JSON allows these in a string, but Python's `splitlines` would cut a row of a log at them.
_ESCAPED_LINE_BREAKS = {0x85: r"\u0085", 0x2028: r"\u2028", 0x2029: r"\u2029"}


class WriteError(RunError):
    """A file cannot be written, for a reason such as a full disk or a missing permission."""


@contextmanager
def replacing(path: Path, *, folder: bool = False) -> Iterator[Path]:
    """Yield a scratch path to write. Afterwards it is synced to disk and renamed to `path`.

    If the block raises, `path` stays as it was. With `folder`, the scratch path is an empty folder.
    """
    scratch = beside(path, "partial")
    backup = beside(path, _BACKUP_SUFFIX)
    with writing(path):
        try:
            remove(scratch)
            directory = scratch if folder else path.parent
            directory.mkdir(parents=True, exist_ok=True)
            yield scratch

            for entry in scratch.rglob("*"):
                sync(entry)
            sync(scratch)
            # A rename cannot overwrite a folder, so the old one is first renamed to a backup.
            # If the process is killed between the two renames, `surviving` finds that backup.
            if folder and path.exists():
                remove(backup)
                path.rename(backup)
            _rename_with_retries(scratch, path)
            sync(path.parent)
            with removing(backup):
                remove(backup)
        finally:
            with suppress(OSError):
                remove(scratch)


def write_file(path: Path, content: bytes) -> None:
    """Write a file atomically."""
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def surviving(folder: Path) -> Path:
    """Return the folder, or its backup if a kill in the middle of `replacing` left only that."""
    if not folder.exists():
        for suffix in (_BACKUP_SUFFIX, "old"):  # Version 0.2 used "old".
            backup = beside(folder, suffix)
            if backup.exists():
                return backup
    return folder


def _rename_with_retries(source: Path, target: Path) -> Path:
    """Rename `source` over `target`, and retry for ten seconds if permission is denied.

    Windows denies it while another program, such as a virus scanner, has either of them open.
    """
    for _ in range(100):
        with suppress(PermissionError):
            return source.replace(target)
        time.sleep(0.1)
    return source.replace(target)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of entries, to the disk."""
    is_windows = os.name == "nt"  # It cannot open a folder, and syncs only writable files.
    if is_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission in the block into a WriteError that names `path`."""
    try:
        yield
    except OSError as error:
        if errno.errorcode.get(error.errno or 0) not in _DISK_ERRORS:
            raise
        raise WriteError(f"Cannot write {path}: {error.strerror}.") from None


@contextmanager
def removing(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into a warning that `path` cannot be removed.

    What stays behind only takes space, which is no reason to stop training.
    """
    try:
        yield
    except OSError as error:
        _warn_once(f"Cannot remove {path}: {error.strerror}. It stays for now.")


def beside(path: Path, suffix: str) -> Path:
    """Return the hidden sibling `.<name>.<suffix>` of a path."""
    return path.with_name(f".{path.name}.{suffix}")


def remove(path: Path) -> None:
    """Delete a file, a symlink or a whole folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    """Copy a file or a folder, as hard links where possible. The source may be read-only."""
    if source.is_dir():
        target.mkdir(parents=True)
        for entry in source.iterdir():
            link_or_copy(entry, target / entry.name)
        return
    try:
        os.link(source.resolve(), target)
    except OSError:  # Not every file system has hard links, and some limit their number.
        shutil.copyfile(source, target)


def fingerprint(file: Path) -> dict[str, Any]:
    """Return a file's size and SHA-256 checksum, as a manifest stores them."""
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return {"bytes": file.stat().st_size, "sha256": digest}


def to_json(value: object, indent: int | None = None) -> bytes:
    """Return strict JSON for people to read, with a final newline.

    Text outside ASCII is not escaped, and NaN or infinity becomes null.
    """
    # Python's json can replace NaN and infinity only while it parses, hence the round trip.
    with_nan = json.dumps(value, default=_to_builtin)
    finite = json.loads(with_nan, parse_constant=lambda _: None)
    text = json.dumps(finite, indent=indent, ensure_ascii=False)
    return text.translate(_ESCAPED_LINE_BREAKS).encode(errors="backslashreplace") + b"\n"


def _to_builtin(value: object) -> object:
    """Return a value that json does not know as a dict, a list or a number, or else as text."""
    if isinstance(value, Mapping):
        return dict(value)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if hasattr(value, "tolist"):  # Tensors, and NumPy's arrays and scalars.
        return value.tolist()
    return str(value)
