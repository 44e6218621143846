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

from trainlib import hash_files, read_image

from .listing import Listing

MOST_BYTES = 16e9  # Beyond this, the entries that were used longest ago are removed.


def key_of(listing: Listing) -> str | None:
    """What identifies the images and the code that decodes them. None if no file has them."""
    if listing.part and not listing.packs:
        return None
    paths = list(map(str, listing.paths))  # Text is several times as fast to handle.
    # Unlike a Path's, this test does not raise where a folder may not be entered.
    can_read = [os.path.isfile(p) and os.access(p, os.R_OK) for p in paths]  # noqa: PTH113
    here = f"{Path.cwd()}{os.sep}"
    files = [p if os.path.isabs(p) else here + p for p in compress(paths, can_read)]  # noqa: PTH117
    code = [*sorted(Path(__file__).parent.glob("*.py")), Path(inspect.getfile(read_image))]
    facts = [
        [hash_files(*files), can_read, sorted(listing.faults), len(listing.files)],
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
