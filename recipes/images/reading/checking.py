"""Open every image of a listing once, or recall what an earlier launch found in the same files."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from trainlib import UserError, read_image

from . import cache
from .listing import Listing
from .pixels import as_image, checksum_of, fit, open_cell, to_pixels
from .resized import ResizedCopies

SMALL = 64  # Up to this many pixels a side, images are decoded once and kept,
CACHE_BYTES = 4e9  # as long as a split takes no more than this.

# From a cell to the pixels, or a thumbnail if they are not kept, and the checksums of its bytes and
# of its pixels. Or else the fault.
Found = tuple[np.ndarray, bytes, bytes] | str
Opener = Callable[[dict[str, Any]], Found]


@dataclass
class Findings:
    """What opening the images has shown. Each array has an entry for each row of the listing."""

    channels: np.ndarray  # 1 for grey, 3 for colour, and 0 for an image that cannot be used.
    contrasts: np.ndarray  # From the darkest value to the brightest.
    lengths: np.ndarray  # In bytes.
    checksums: np.ndarray  # (N, 16): of those bytes.
    looks: np.ndarray  # (N, 16): a checksum of the pixels, in whatever format they are stored.
    pixels: np.ndarray  # (N, H, W, C), or empty if the images are too large to keep.

    def sound_checksums(self) -> list[bytes]:
        return [checksum.tobytes() for checksum in self.checksums[self.channels > 0]]


@dataclass
class Checked:
    """A listing whose images have all been opened once."""

    listing: Listing
    rows: list[int]  # Those that are sound.
    findings: Findings

    def only(self, rows: list[int]) -> "Checked":
        return replace(self, rows=rows)

    @property
    def labels(self) -> list[str | None]:
        return [self.listing.labels[row] for row in self.rows]

    @property
    def looks(self) -> list[bytes]:
        """Identical images have equal ones."""
        return [look.tobytes() for look in self.findings.looks[self.rows]]

    @property
    def has_colour(self) -> bool:
        return bool((self.findings.channels == 3).any())


def native_size(listing: Listing, key: str | None) -> tuple[int, int]:
    """The images' own (height, width) if they are small and alike, and otherwise 64 by 64."""
    if stored := cache.load(key, "native", ["size"]):
        height, width = stored["size"].tolist()
        return height, width
    sizes = set()
    for cell in listing.cells(range(0, len(listing.files), len(listing.files) // 50 + 1)):
        with suppress(UserError):
            sizes.add(open_cell(cell, 2 * SMALL).size[::-1])
    size = sizes.pop() if len(sizes) == 1 and max(max(sizes)) <= SMALL else (SMALL, SMALL)
    cache.save(key, "native", {"size": np.array(size)})
    return size


def check_images(
    listing: Listing, size: tuple[int, int], key: str | None, copies: ResizedCopies | None = None
) -> Checked:
    """Decode every image: only that finds one which is cut short. Faults go to the listing.

    `key` is the listing's in the cache. With `copies`, the same decoding makes those.
    """
    count = len(listing.files)
    is_small = max(size) <= SMALL and count * size[0] * size[1] * 3 <= CACHE_BYTES
    kept_size = size if is_small and not copies else None
    if copies:
        entry, opener = f"resized-{size[0]}x{size[1]}", partial(_open_copy, copies=copies)
    else:
        entry = f"{size[0]}x{size[1]}" if is_small else "large"
        opener = partial(_open, kept_size=kept_size)
    recalled = _recall(listing, opener, key, entry)
    if recalled and copies and copies.writes and not copies.has_all(recalled[0].sound_checksums()):
        recalled = None
    if recalled:
        findings, faults = recalled
    else:
        title = "caching images" if copies and copies.writes else "checking images"
        findings, faults = _open_all(listing, opener, kept_size, title)
        if cache.key_of(listing) == key:  # No file has changed in the meantime.
            cache.save(key, entry, vars(findings))
    listing.faults.update(faults)

    return Checked(listing, [row for row in range(count) if row not in listing.faults], findings)


def refuse_blank(split: Checked) -> None:
    """Stop if all the images have lost their content in being turned into 8 bits on white."""
    if not split.rows or split.findings.contrasts.max() >= 32:
        return
    (cell,) = split.listing.cells(split.rows[:1])
    stored = read_image(cell.get("bytes") or os.fsdecode(cell["path"]), raw=True)
    blank = f"{split.listing.files[split.rows[0]]} and all other training images are nearly blank"
    if stored.mode.startswith("I"):
        raise UserError(f"{blank}. If they hold 12-bit values, scale those to all 16 bits.")
    if stored.has_transparency_data and len(set(split.looks)) == 1:
        raise UserError(f"{blank}: what is transparent becomes white. Give them a dark ground.")


def _recall(
    listing: Listing, opener: Opener, key: str | None, entry: str
) -> tuple[Findings, dict[int, str]] | None:
    """Images that failed are tried again, since the disk or the memory may have been at fault."""
    stored = cache.load(key, entry, [field.name for field in fields(Findings)])
    if stored is None:
        return None
    findings, faults = Findings(**stored), {}
    for row in np.flatnonzero(findings.channels == 0).tolist():
        if row not in listing.faults:
            found = opener(listing.cells([row])[0])
            if not isinstance(found, str):
                return None
            faults[row] = found
    return findings, faults


def _open_all(
    listing: Listing, opener: Opener, kept_size: tuple[int, int] | None, title: str
) -> tuple[Findings, dict[int, str]]:
    count = len(listing.files)
    channels, contrasts = np.zeros(count, np.uint8), np.zeros(count, np.uint8)
    lengths, checksums = np.zeros(count, np.int64), np.zeros((count, 16), np.uint8)
    looks, kept, faults = np.zeros((count, 16), np.uint8), {}, {}
    wanted = [row for row in range(count) if row not in listing.faults]
    # The machine's other processes wait for this one, so it takes their threads too.
    threads = torch.get_num_threads() * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    bar = tqdm(total=len(wanted), desc=title, unit=" images", delay=1, leave=False, disable=None)
    with bar, ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(wanted), 256):
            rows = wanted[start : start + 256]
            cells = listing.cells(rows)
            lengths[rows] = list(map(_length, cells))
            each = map if lengths[rows].max() < 4096 else pool.map  # Threads would cost more.
            for row, found in zip(rows, each(opener, cells), strict=True):
                bar.update()
                if isinstance(found, str):
                    faults[row] = found
                    continue
                picture, checksum, look = found
                channels[row], contrasts[row] = picture.shape[2], np.ptp(picture)
                checksums[row] = np.frombuffer(checksum, np.uint8)
                looks[row] = np.frombuffer(look, np.uint8)
                if kept_size:
                    kept[row] = picture
    pixels = np.zeros((count, *(kept_size or (0, 0)), channels.max(initial=1)), np.uint8)
    for row, picture in kept.items():
        pixels[row] = picture  # Among colour images, a grey one gets three equal channels.
    return Findings(channels, contrasts, lengths, checksums, looks, pixels), faults


def _open(cell: dict[str, Any], kept_size: tuple[int, int] | None) -> Found:
    try:
        image = open_cell(cell, 2 * max(kept_size) if kept_size else 8)
        checksum = checksum_of(cell)
    except UserError as error:
        return str(error.__cause__)
    picture = to_pixels(fit(image, kept_size)) if kept_size else _thumbnail(image)
    return picture, checksum, _look(image)


def _open_copy(cell: dict[str, Any], copies: ResizedCopies) -> Found:
    """All is learnt from the copy, so an image that has one already is not decoded."""
    try:
        checksum = checksum_of(cell)
        stored = copies.read(checksum)
        pixels = copies.make(cell, checksum) if stored is None else stored
    except UserError as error:
        return str(error.__cause__)
    if stored is None:
        copies.write(checksum, pixels)  # If this fails, that is no fault of the image.
    image = as_image(pixels)
    return _thumbnail(image), checksum, _look(image)


def _look(image: Image.Image) -> bytes:
    return hashlib.sha256(str(image.size).encode() + image.convert("RGB").tobytes()).digest()[:16]


def _thumbnail(image: Image.Image) -> np.ndarray:
    return to_pixels(image.resize((32, 32)))


def _length(cell: dict[str, Any]) -> int:
    with suppress(OSError):
        return (
            len(cell.get("bytes") or b"")
            or Path(os.fsdecode(cell.get("path") or "")).stat().st_size
        )
    return 0
