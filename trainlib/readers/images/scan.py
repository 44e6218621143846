"""Decode every image once, or recall what an earlier launch found in the same files."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch
from platformdirs import user_cache_path
from tqdm import tqdm

from trainlib.data.hashing import file_checksums, hash_files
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
Checksums = dict[Any, str]  # Of image files, by their paths.

# What decoding an image shows.
_FINDINGS = np.dtype(
    [
        ("channels", "u1"),  # 1 for grey, 3 for colour, and 0 until the image has been decoded.
        ("contrast", "u1"),  # From the darkest value to the brightest.
        ("length", "i8"),  # In bytes.
        ("checksum", "V16"),  # Of those bytes.
        ("look", "V16"),  # A checksum of the pixels, in whatever format they are stored.
    ]
)


@dataclass
class Split:
    """Some rows of an index whose images have all been decoded once."""

    index: Index
    findings: np.ndarray  # A record of `_FINDINGS` for each row of the index.
    pixels: np.ndarray  # (N, H, W, C) for those rows, or empty if the images are too large to keep.
    rows: list[int]

    def only(self, rows: list[int]) -> "Split":
        return replace(self, rows=rows)

    def valid(self) -> "Split":
        return self.only([row for row in self.rows if row not in self.index.faults])

    @property
    def labels(self) -> list[str | None]:
        return [self.index.labels[row] for row in self.rows]

    def found(self, field: str) -> list[Any]:
        """Return one field of each image's findings, such as "checksum"."""
        return list(self.findings[field][self.rows].tolist())


def scan_splits(
    indexes: dict[str, Index], size: Size, copies: ResizedCopies | None
) -> dict[str, Split]:
    """Only decoding finds an image that is cut short. It also makes the `copies`.

    Faults go to the indexes.
    """
    if copies and copies.writes:
        copies.claim()
    splits = {name: _scan(index, size, copies) for name, index in indexes.items()}
    if copies and copies.writes:
        copies.keep_only(chain(*(split.found("checksum") for split in splits.values())))
    return splits


def _scan(index: Index, size: Size, copies: ResizedCopies | None) -> Split:
    """Decode the images that no earlier launch has decoded, and return the valid ones.

    Those that failed then are tried again, since the disk or the memory may have been at fault.
    """
    count = len(index.files)
    is_small = max(size) <= SMALL and count * size[0] * size[1] * 3 <= MEMORY_BYTES
    kept_size = size if is_small and not copies else None
    variant = f"resized-{size}" if copies else str(kept_size)
    checksums = _checksums(index)
    file = _cache_file(index, checksums, variant)
    no_pixels = np.zeros((count, *(kept_size or (0, 0)), 1), np.uint8)
    findings, pixels = _load(file) or (np.zeros(count, _FINDINGS), no_pixels)
    is_decoded = findings["channels"] > 0
    if copies and copies.writes:
        is_decoded &= copies.has_each(findings["checksum"].tolist())

    wanted = [row for row in np.flatnonzero(~is_decoded).tolist() if row not in index.faults]
    pictures = _decode_rows(index, wanted, findings, checksums, kept_size, copies)
    if set(wanted) - index.faults.keys():
        # Among colour images, a grey one gets three equal channels.
        pixels = np.broadcast_to(pixels, (*pixels.shape[:3], findings["channels"].max())).copy()
        for row, picture in pictures.items():
            pixels[row] = picture
        # Only if no image has changed in the meantime.
        if file and file == _cache_file(index, _checksums(index), variant):
            _save(file, findings, pixels)
    return Split(index, findings, pixels, list(range(count))).valid()


def _decode_rows(
    index: Index,
    wanted: list[int],
    findings: np.ndarray,
    checksums: Checksums,
    kept_size: Size | None,
    copies: ResizedCopies | None,
) -> dict[int, np.ndarray]:
    """Fill in these rows' findings or faults. Return their pixels, if they are kept."""
    decode = partial(_decode, checksums=checksums, kept_size=kept_size, copies=copies)
    pictures = {}
    # The machine's other processes wait for this one, so it takes their threads too.
    threads = torch.get_num_threads() * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    bar = tqdm(desc="reading images", total=len(wanted), delay=1, leave=False, disable=None)
    with bar, ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(wanted), 256):
            rows = wanted[start : start + 256]
            sources = list(map(index.source, rows))
            lengths = list(map(_length, sources))
            each = map if max(lengths) < 4096 else pool.map  # Threads would cost more.
            for row, length, found in zip(rows, lengths, each(decode, sources), strict=True):
                bar.update()
                if isinstance(found, str):
                    index.faults[row] = found
                    continue
                picture, checksum, look = found
                findings[row] = picture.shape[2], np.ptp(picture), length, checksum, look
                if kept_size:
                    pictures[row] = picture
    return pictures


def _decode(
    source: Source, checksums: Checksums, kept_size: Size | None, copies: ResizedCopies | None
) -> tuple[np.ndarray, bytes, bytes] | str:
    """The pixels or a thumbnail, and checksums of the bytes and the pixels. Or else the fault."""
    try:
        checksum = bytes.fromhex(checksums.get(source, "")) or checksum_of(source)
        if copies:  # All is learnt from the copy, so an image that has one is not decoded.
            image = as_image(copies.read_or_make(source, checksum))
        else:
            image = read_image(source, at_least=2 * max(kept_size) if kept_size else 8)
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


def native_size(index: Index) -> Size:
    """The images' own (height, width) if they are small and alike, and otherwise 64 by 64."""
    sizes = set()
    for row in range(0, len(index.files), len(index.files) // 50 + 1):
        with suppress(UserError):
            width, height = read_image(index.source(row), at_least=2 * SMALL).size
            if max(width, height) > SMALL:
                return SMALL, SMALL
            sizes.add((height, width))
    return sizes.pop() if len(sizes) == 1 else (SMALL, SMALL)


def refuse_blank(split: Split) -> None:
    """Stop if all the images have lost their content in being turned into 8 bits on white."""
    if not split.rows or max(split.found("contrast")) >= 32:
        return
    stored = read_image(split.index.source(split.rows[0]), raw=True)
    blank = f"{split.index.files[split.rows[0]]} and all other training images are nearly blank"
    if stored.mode.startswith("I"):
        raise UserError(f"{blank}. If they hold 12-bit values, scale those to all 16 bits.")
    if stored.has_transparency_data and len(set(split.found("look"))) == 1:
        raise UserError(f"{blank}: what is transparent becomes white. Give them a dark background.")


def _checksums(index: Index) -> Checksums:
    """Return the checksums of the images that are files of their own, and can be read."""
    return file_checksums(list(filter(None, index.paths)), ignored=(OSError, ValueError))


def _cache_file(index: Index, checksums: Checksums, variant: str) -> Path | None:
    """Return the file for what this code finds in these images, or None if no file holds them."""
    if index.part and not index.packs:
        return None
    of_rows = list(map(checksums.get, index.paths))
    content = of_rows, hash_files(*index.packs), index.part
    code = hash_files(*sorted(Path(__file__).parent.glob("*.py")), image_files.__file__)
    name = hash_facts(content, code, PIL.__version__, variant)
    return user_cache_path("trainlib") / "images" / f"{name}.npz"


def _load(file: Path | None) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the saved findings and pixels, or None if they are absent or damaged."""
    if file:
        with suppress(OSError):
            os.utime(file)  # It has been used now.
        # A damaged archive can fail in any way.
        with suppress(Exception), file.open("rb") as stream, np.load(stream) as stored:
            if stored.zip.testzip() is None:
                return stored["findings"], stored["pixels"]
    return None


def _save(file: Path, findings: np.ndarray, pixels: np.ndarray) -> None:
    """If this fails or is cut short, `_load` notices, and the next launch only takes longer."""
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, findings=findings, pixels=pixels)
        total = 0
        for entry in sorted(file.parent.iterdir(), key=os.path.getmtime, reverse=True):
            total += entry.stat().st_size
            if total > CACHE_BYTES:
                entry.unlink()
