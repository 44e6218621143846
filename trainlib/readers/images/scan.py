"""Decode every image once, or recall what an earlier launch found in the same files."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import PIL
import torch
from platformdirs import user_cache_path
from tqdm import tqdm

from trainlib.data.hashing import hash_files
from trainlib.errors import UserError
from trainlib.readers import image_files
from trainlib.readers.files import hash_facts
from trainlib.readers.image_files import as_image, read_image, to_pixels
from trainlib.readers.images.crops import fit
from trainlib.readers.images.index import Index, Source, checksum_of
from trainlib.readers.images.resized import ResizedCopies

SMALL = 64  # Up to this many pixels a side, images are decoded once and kept,
MEMORY_BYTES = 4e9  # as long as a split takes no more than this.
CACHE_BYTES = 16e9  # Beyond this, the entries that were used longest ago leave the disk.

Size = tuple[int, int]


@dataclass
class Findings:
    """What decoding the images has shown. Each array has an entry for each row of the index."""

    channels: np.ndarray  # 1 for grey, 3 for colour, and 0 for an image that cannot be used.
    contrasts: np.ndarray  # From the darkest value to the brightest.
    lengths: np.ndarray  # In bytes.
    checksums: np.ndarray  # (N, 16): of those bytes.
    looks: np.ndarray  # (N, 16): a checksum of the pixels, in whatever format they are stored.
    pixels: np.ndarray  # (N, H, W, C), or empty if the images are too large to keep.

    def valid_checksums(self) -> list[bytes]:
        return [checksum.tobytes() for checksum in self.checksums[self.channels > 0]]


@dataclass
class Split:
    """Some rows of an index whose images have all been decoded once."""

    index: Index
    findings: Findings
    rows: list[int]

    def only(self, rows: list[int]) -> "Split":
        return replace(self, rows=rows)

    def valid(self) -> "Split":
        return self.only([row for row in self.rows if row not in self.index.faults])

    @property
    def labels(self) -> list[str | None]:
        return [self.index.labels[row] for row in self.rows]

    @property
    def looks(self) -> list[bytes]:
        """Identical images have equal ones."""
        return [look.tobytes() for look in self.findings.looks[self.rows]]


def scan_splits(
    indexes: dict[str, Index], keys: dict[str, str], size: Size, copies: ResizedCopies | None
) -> dict[str, Split]:
    """Only decoding finds an image that is cut short. It also makes the `copies`.

    Faults go to the indexes. `keys` are their `cache_key`s.
    """
    if copies and copies.writes:
        copies.claim()
    splits = {}
    for name, index in indexes.items():
        findings = _recall_or_scan(index, keys[name], size, copies)
        splits[name] = Split(index, findings, list(range(len(index.files)))).valid()
    if copies and copies.writes:
        copies.keep_only(c for split in splits.values() for c in split.findings.valid_checksums())
    return splits


def _recall_or_scan(index: Index, key: str, size: Size, copies: ResizedCopies | None) -> Findings:
    is_small = max(size) <= SMALL and len(index.files) * size[0] * size[1] * 3 <= MEMORY_BYTES
    kept_size = size if is_small and not copies else None
    entry = f"resized-{size}" if copies else str(kept_size)
    if stored := _load(key, entry, [field.name for field in fields(Findings)]):
        findings = Findings(**stored)
        # Images that failed are tried again, since the disk or the memory may have been at fault.
        failed = set(np.flatnonzero(findings.channels == 0).tolist()) - index.faults.keys()
        retried = {row: _decode(index.source(row), kept_size, copies) for row in failed}
        faults = {row: found for row, found in retried.items() if isinstance(found, str)}
        lacks_copies = copies and copies.writes and not copies.has_all(findings.valid_checksums())
        if len(faults) == len(failed) and not lacks_copies:
            index.faults |= faults
            return findings
    findings, faults = _scan(index, kept_size, copies)
    if cache_key(index) == key:  # No file has changed in the meantime.
        _save(key, entry, vars(findings))
    index.faults |= faults
    return findings


def _scan(
    index: Index, kept_size: Size | None, copies: ResizedCopies | None
) -> tuple[Findings, dict[int, str]]:
    """Decode every image that has no fault yet. Return the findings, and the new faults by row."""
    count = len(index.files)
    decode = partial(_decode, kept_size=kept_size, copies=copies)
    channels = np.zeros(count, np.uint8)
    contrasts = np.zeros(count, np.uint8)
    lengths = np.zeros(count, np.int64)
    checksums = np.zeros((count, 16), np.uint8)
    looks = np.zeros((count, 16), np.uint8)
    kept = {}
    faults = {}
    wanted = [row for row in range(count) if row not in index.faults]
    # The machine's other processes wait for this one, so it takes their threads too.
    threads = torch.get_num_threads() * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    bar = tqdm(desc="reading images", total=len(wanted), delay=1, leave=False, disable=None)
    with bar, ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(wanted), 256):
            rows = wanted[start : start + 256]
            sources = [index.source(row) for row in rows]
            lengths[rows] = list(map(_length, sources))
            each = map if lengths[rows].max() < 4096 else pool.map  # Threads would cost more.
            for row, found in zip(rows, each(decode, sources), strict=True):
                bar.update()
                if isinstance(found, str):
                    faults[row] = found
                    continue
                picture, checksum, look = found
                channels[row], contrasts[row] = picture.shape[2], np.ptp(picture)
                checksums[row], looks[row] = list(checksum), list(look)
                if kept_size:
                    kept[row] = picture
    pixels = np.zeros((count, *(kept_size or (0, 0)), channels.max(initial=1)), np.uint8)
    for row, picture in kept.items():
        pixels[row] = picture  # Among colour images, a grey one gets three equal channels.
    return Findings(channels, contrasts, lengths, checksums, looks, pixels), faults


def _decode(
    source: Source, kept_size: Size | None, copies: ResizedCopies | None
) -> tuple[np.ndarray, bytes, bytes] | str:
    """The pixels or a thumbnail, and checksums of the bytes and the pixels. Or else the fault."""
    try:
        if copies:  # All is learnt from the copy, so an image that has one is not decoded.
            checksum = checksum_of(source)
            image = as_image(copies.read_or_make(source, checksum))
        else:
            image = read_image(source, at_least=2 * max(kept_size) if kept_size else 8)
            checksum = checksum_of(source)
    except (OSError, ValueError) as error:
        return "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error})"
    except UserError as error:
        if error.__cause__ is None:  # The copy cannot be written, which is no fault of the image.
            raise
        return str(error.__cause__)
    look = hashlib.sha256(str(image.size).encode() + image.convert("RGB").tobytes()).digest()[:16]
    return to_pixels(fit(image, kept_size) if kept_size else image.resize((32, 32))), checksum, look


def _length(source: Source) -> int:
    with suppress(OSError, ValueError):
        return len(source) if isinstance(source, bytes) else Path(source).stat().st_size
    return 0


def native_size(index: Index, key: str) -> Size:
    """The images' own (height, width) if they are small and alike, and otherwise 64 by 64."""
    if stored := _load(key, "native", ["size"]):
        height, width = stored["size"].tolist()
        return height, width
    sizes = set()
    for row in range(0, len(index.files), len(index.files) // 50 + 1):
        with suppress(UserError):
            sizes.add(read_image(index.source(row), at_least=2 * SMALL).size[::-1])
    size = sizes.pop() if len(sizes) == 1 and max(max(sizes)) <= SMALL else (SMALL, SMALL)
    _save(key, "native", {"size": np.array(size)})
    return size


def refuse_blank(split: Split) -> None:
    """Stop if all the images have lost their content in being turned into 8 bits on white."""
    if not split.rows or split.findings.contrasts.max() >= 32:
        return
    stored = read_image(split.index.source(split.rows[0]), raw=True)
    blank = f"{split.index.files[split.rows[0]]} and all other training images are nearly blank"
    if stored.mode.startswith("I"):
        raise UserError(f"{blank}. If they hold 12-bit values, scale those to all 16 bits.")
    if stored.has_transparency_data and len(set(split.looks)) == 1:
        raise UserError(f"{blank}: what is transparent becomes white. Give them a dark background.")


def cache_key(index: Index) -> str:
    """What identifies the images and the code that decodes them. Empty if no file holds them."""
    if index.part and not index.packs:
        return ""
    paths = list(filter(None, index.paths))
    # Unlike a Path's, this test does not raise where a folder may not be entered.
    can_read = [os.path.isfile(path) and os.access(path, os.R_OK) for path in paths]  # noqa: PTH113
    content = hash_files(*compress(paths, can_read)), hash_files(*index.packs), index.part
    code = hash_files(*sorted(Path(__file__).parent.glob("*.py")), image_files.__file__)
    rows = can_read, sorted(index.faults), len(index.files)
    return hash_facts(content, rows, code, PIL.__version__)


def _entry_file(key: str, name: str) -> Path:
    return user_cache_path("trainlib") / "images" / f"{hash_facts(key, name)}.npz"


def _load(key: str, name: str, arrays: list[str]) -> dict[str, np.ndarray] | None:
    """These arrays as they were saved, or None if the entry is absent or damaged."""
    file = _entry_file(key, name)
    with suppress(OSError):
        os.utime(file)  # It has been used now.
    # A damaged archive can fail in any way.
    with suppress(Exception), file.open("rb") as stream, np.load(stream) as stored:
        if stored.zip.testzip() is None:
            return {array: stored[array] for array in arrays}
    return None


def _save(key: str, name: str, arrays: dict[str, np.ndarray]) -> None:
    """If this fails or is cut short, `_load` notices, and the next launch only takes longer."""
    if not key:
        return
    file = _entry_file(key, name)
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, **arrays)  # type: ignore[arg-type]
        total = 0
        for entry in sorted(file.parent.iterdir(), key=lambda each: -each.stat().st_mtime_ns):
            total += entry.stat().st_size
            if total > CACHE_BYTES:
                entry.unlink()
