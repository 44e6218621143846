"""One checksum for the content of many files, without reading the unchanged ones again."""

# Paths stay text here: for many files, making a Path of each costs more than all the rest.

import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress

from platformdirs import user_cache_path
from tqdm import tqdm

from trainlib.errors import UserError

# Some file systems keep times to two seconds, so a newer file could change again unseen.
_SETTLED_NS = 2 * 10**9


def hash_files(*paths: str | os.PathLike[str]) -> str:
    """Return one checksum of files. As a dataset's `content_hash`, it lets a run notice changes.

    Each file's checksum is kept in the user's cache folder, and the file is read again only when
    its size or its times have changed.

    Args:
        *paths: Files or folders. Their order counts, but not where they lie. A folder stands for
            all the files below it, with their names, except hidden ones.
    """
    try:
        named = [pair for path in paths for pair in _files_of(_absolute(path))]
        checksums = _checksums([file for _, file in named])
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    listing = [[name, checksum] for (name, _), checksum in zip(named, checksums, strict=True)]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:32]


def _absolute(path: str | os.PathLike[str]) -> str:
    path = os.path.expanduser(path)
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _files_of(path: str, name: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Each file's name below `path`, and its own path. Links are followed, but not in circles."""
    if not os.path.isdir(path):
        yield name, path
    elif (real := os.path.realpath(path)) not in above:
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from _files_of(entry.path, f"{name}/{entry.name}", (*above, real))
            elif entry.is_file():
                yield f"{name}/{entry.name}", entry.path


def _checksums(files: list[str]) -> list[str]:
    if not files:
        return []
    home = os.fsencode(os.path.commonpath([min(files), max(files)]))
    cache = user_cache_path("trainlib") / "hashes" / f"{hashlib.sha256(home).hexdigest()[:32]}.json"
    known: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        known = json.loads(cache.read_bytes())

    checksums, learnt = [], {}
    for file in tqdm(files, "hashing files", delay=3, leave=False, disable=None):
        facts = os.stat(file)
        edition = f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"
        known_edition, checksum = known.get(file, ("", ""))
        if known_edition != edition:
            is_settled = time.time_ns() - facts.st_ctime_ns > _SETTLED_NS
            with open(file, "rb") as stream:
                checksum = hashlib.file_digest(stream, "sha256").hexdigest()[:32]
            if is_settled:
                learnt[file] = [edition, checksum]
        checksums.append(checksum)

    if learnt:
        scratch = cache.with_suffix(f".{uuid.uuid4().hex}")
        with suppress(OSError):  # Without a cache, the next launch only takes longer.
            cache.parent.mkdir(parents=True, exist_ok=True)
            scratch.write_text(json.dumps(known | learnt))
            scratch.replace(cache)
    return checksums
