"""One checksum for the content of many files, without reading the unchanged ones again."""

# Paths stay text here: for many files, making a Path of each costs more than all the rest.

import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress

from platformdirs import user_cache_path
from tqdm import tqdm

from trainlib.errors import UserError

# A checksum is cached only once its file is this old. Some file systems keep times to two seconds,
# so a newer file could change again and keep its times.
_SETTLED_NS = 2 * 10**9


def hash_files(*paths: str | os.PathLike[str]) -> str:
    """Return one checksum of files. As a dataset's `content_hash`, it lets a run notice changes.

    Each file's checksum is kept in the user's cache folder, and the file is read again only when
    its size or its times have changed.

    Args:
        *paths: Files or folders. Their order counts, but not where they lie. A folder stands for
            all the files below it, with their names, except hidden ones.
    """
    named_files: list[tuple[str, str]] = []
    try:
        for path in paths:
            named_files += _list_files(_absolute(path))
        checksums = file_checksums([file for _, file in named_files])
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    listing = [[name, checksums[file]] for name, file in named_files]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:32]


def _absolute(path: str | os.PathLike[str]) -> str:
    """Return an absolute path. `os.path.abspath` would resolve `..` wrongly after a symlink."""
    path = os.path.expanduser(path)
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _list_files(
    path: str, name: str = "", parents: tuple[str, ...] = ()
) -> Iterator[tuple[str, str]]:
    """Yield the relative name and the full path of each file at or below `path`, sorted by name.

    Symlinks are followed, unless they lead back to one of `parents`, the folders being listed.
    """
    if not os.path.isdir(path):
        yield name, path
        return
    real_path = os.path.realpath(path)
    if real_path in parents:
        return
    for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            continue
        entry_name = f"{name}/{entry.name}"
        if entry.is_dir():
            yield from _list_files(entry.path, entry_name, (*parents, real_path))
        elif entry.is_file():
            yield entry_name, entry.path


def file_checksums(
    files: Sequence[str], ignored: tuple[type[Exception], ...] = ()
) -> dict[str, str]:
    """Return each file's checksum by its path, from the cache if the file has not changed.

    A checksum is the first 16 bytes of the SHA-256, in hex. A file is left out if reading it raises
    one of the `ignored` errors.
    """
    if not files:
        return {}
    # There is one cache file for each common folder. The first and the last path determine that.
    common_folder = os.path.commonpath([_absolute(min(files)), _absolute(max(files))])
    cache_name = hashlib.sha256(os.fsencode(common_folder)).hexdigest()[:32]
    cache_file = user_cache_path("trainlib") / "hashes" / f"{cache_name}.json"
    cached: dict[str, list[str]] = {}  # For each file: its version, and its checksum.
    with suppress(OSError, ValueError):
        cached = json.loads(cache_file.read_bytes())

    checksums = {}
    new_entries = {}
    for file in tqdm(files, "hashing files", delay=3, leave=False, disable=None):
        try:
            stat = os.stat(file)
            version = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
            cached_version, checksum = cached.get(file, ("", ""))
            if cached_version != version:
                age_ns = time.time_ns() - stat.st_ctime_ns
                with open(file, "rb") as stream:
                    checksum = hashlib.file_digest(stream, "sha256").hexdigest()[:32]
                if age_ns > _SETTLED_NS:
                    new_entries[file] = [version, checksum]
        except ignored:
            continue
        checksums[file] = checksum

    if new_entries:
        temporary = cache_file.with_suffix(f".{uuid.uuid4().hex}")
        with suppress(OSError):  # Without a cache, the next launch only takes longer.
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_text(json.dumps(cached | new_entries))
            temporary.replace(cache_file)
    return checksums
