"""Write files so that a kill, or a power cut, leaves the old version or the new one."""

import dataclasses
import errno
import hashlib
import json
import logging
import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from trainlib.errors import RunError

log = logging.getLogger("trainlib")

_DISK_FAULTS = ("ENOSPC", "EDQUOT", "EFBIG", "EROFS", "EIO", "EACCES", "EPERM", "ENOTDIR", "EEXIST")
_OLD = (
    "trainlib-old"  # We delete what has this suffix, so it must be none that a user would choose.
)


class WriteError(RunError):
    pass


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into a message that names the file."""
    try:
        yield
    except OSError as error:
        if errno.errorcode.get(error.errno or 0) not in _DISK_FAULTS:
            raise
        raise WriteError(f"Cannot write {path}: {error.strerror}.") from None


@contextmanager
def removing(path: Path) -> Iterator[None]:
    """What cannot be removed only takes space, so it is no reason to end a run."""
    try:
        yield
    except OSError as error:
        _warn_once(f"Cannot remove {path}: {error.strerror}. It stays for now.")


_warn_once = cache(log.warning)


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def remove(path: Path) -> None:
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


def sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, *, folder: bool = False) -> Iterator[Path]:
    """Yield a scratch path. Once it is written, it is synced and takes the place of `path`."""
    scratch, old = beside(path, "partial"), beside(path, _OLD)
    with writing(path):
        try:
            remove(scratch)
            (scratch if folder else path.parent).mkdir(parents=True, exist_ok=True)
            yield scratch
            for entry in [*scratch.rglob("*"), scratch] if folder else [scratch]:
                sync(entry)
            if folder and path.exists():  # A folder takes two renames. See `surviving`.
                remove(old)
                path.rename(old)
            _replace(scratch, path)
            sync(path.parent)
            with removing(old):
                remove(old)
        finally:
            with suppress(OSError):
                remove(scratch)


def _replace(scratch: Path, path: Path) -> Path:
    """Windows refuses while another program, such as a virus scanner, has either open."""
    for _ in range(100):
        with suppress(PermissionError):
            return scratch.replace(path)
        time.sleep(0.1)
    return scratch.replace(path)


def surviving(folder: Path) -> Path:
    """The folder, or its previous version if a kill fell between the renames of `replacing`."""
    for suffix in (_OLD, "old"):  # The second is the one that version 0.2 used.
        if not folder.exists() and beside(folder, suffix).exists():
            return beside(folder, suffix)
    return folder


def fingerprint(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return {"bytes": file.stat().st_size, "sha256": digest}


def to_json(value: Any, indent: int | None = None) -> bytes:
    """Strict JSON for people to read: text is left as it is, and NaN or infinity becomes null."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if dataclasses.is_dataclass(value):
            return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
        if hasattr(value, "tolist"):
            return plain(value.tolist())
        return None if isinstance(value, float) and not math.isfinite(value) else value

    text = json.dumps(plain(value), indent=indent, ensure_ascii=False, default=str)
    for line_break in "\x85\u2028\u2029":  # Python's splitlines would cut a row at these.
        text = text.replace(line_break, f"\\u{ord(line_break):04x}")
    return text.encode(errors="backslashreplace") + b"\n"


def write_file(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)
