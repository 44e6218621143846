"""Keep what was learnt from a listing's images on the disk, so that the next launch opens none."""

import hashlib
import inspect
import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from itertools import compress
from pathlib import Path

import numpy as np
import PIL
from platformdirs import user_cache_path

from trainlib import UserError, hash_files, read_image

from .listing import Listing

MOST_BYTES = 16e9  # Beyond this, the entries that were used longest ago are removed.


def key_of(listing: Listing) -> str | None:
    """What identifies the images and the code that decodes them. None if no file has them."""
    if listing.part and not listing.packs:
        return None
    here = f"{Path.cwd()}{os.sep}"  # For many files, text is several times as fast as a Path.
    paths = [p if os.path.isabs(p) else here + p for p in map(str, listing.paths)]  # noqa: PTH117
    # Unlike a Path's, this test does not raise where a folder may not be entered.
    can_read = list(map(os.path.isfile, paths))
    try:
        content = hash_files(*compress(paths, can_read))
    except UserError:  # That is rare, so only now is each file asked about.
        can_read = [os.path.isfile(p) and os.access(p, os.R_OK) for p in paths]  # noqa: PTH113
        content = hash_files(*compress(paths, can_read))
    code = [*sorted(Path(__file__).parent.glob("*.py")), Path(inspect.getfile(read_image))]
    facts = [
        [content, can_read, sorted(listing.faults), len(listing.files)],
        [hash_files(*listing.packs), listing.part],
        [hash_files(*code), PIL.__version__],
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _folder() -> Path:
    return user_cache_path("trainlib") / "images"


def load(key: str | None, name: str, arrays: list[str]) -> dict[str, np.ndarray] | None:
    """These arrays as they were saved, or None if the entry is absent or damaged."""
    if key is None:
        return None
    file = _folder() / f"{key}-{name}.npz"
    with suppress(OSError):
        os.utime(file)  # It has been used now.
    # A damaged archive can fail in any way.
    with suppress(Exception), file.open("rb") as stream, np.load(stream) as stored:
        if stored.zip.testzip() is None:
            return {array: stored[array] for array in arrays}
    return None


def save(key: str | None, name: str, arrays: Mapping[str, np.ndarray]) -> None:
    """An entry appears whole or not at all. Without it, the next launch only takes longer."""
    if key is None:
        return
    scratch = _folder() / f"{uuid.uuid4().hex}.partial"
    with suppress(OSError):
        scratch.parent.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("wb") as stream:
                np.savez(stream, **arrays)  # type: ignore[arg-type]
            scratch.replace(_folder() / f"{key}-{name}.npz")
        finally:
            scratch.unlink(missing_ok=True)
        _prune()


def _prune() -> None:
    total = 0
    entries = {file: file.stat() for file in _folder().iterdir()}
    for file in sorted(entries, key=lambda file: entries[file].st_mtime_ns, reverse=True):
        total += entries[file].st_size
        if total > MOST_BYTES:
            file.unlink(missing_ok=True)
