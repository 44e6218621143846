"""From listings to the splits of a run: classes, a check of every image, and validation."""

import hashlib
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainlib import UserError, natural_sorted

from .listing import Listing, clean
from .pixels import fit, open_cell, to_pixels

log = logging.getLogger("trainlib")

SMALL = 64  # Up to this many pixels a side, images are decoded once and kept,
CACHE_BYTES = 4e9  # as long as a split takes no more than this.


@dataclass
class Checked:
    """A listing whose images have all been opened once."""

    listing: Listing
    rows: list[int]  # Those that are sound.
    has_colour: bool
    pixels: dict[int, np.ndarray] | None  # By row, if they are small.
    lengths: list[int]  # In bytes, by row.

    def only(self, rows: list[int]) -> "Checked":
        return replace(self, rows=rows)

    @property
    def labels(self) -> list[str | None]:
        return [self.listing.labels[row] for row in self.rows]


def native_size(listing: Listing) -> tuple[int, int]:
    """The images' own (height, width) if they are small and alike, and otherwise 64 by 64."""
    sizes = set()
    for cell in listing.cells(range(0, len(listing.files), len(listing.files) // 50 + 1)):
        with suppress(UserError):
            sizes.add(open_cell(cell, 2 * SMALL).size[::-1])
    return sizes.pop() if len(sizes) == 1 and max(max(sizes)) <= SMALL else (SMALL, SMALL)


def check_images(listing: Listing, size: tuple[int, int]) -> Checked:
    """Decode every image: only that finds one which is cut short. Faults go to the listing."""
    count = len(listing.files)
    keep = max(size) <= SMALL and count * size[0] * size[1] * 3 <= CACHE_BYTES

    def check(row: int, cell: dict[str, Any]) -> np.ndarray | None:
        if row in listing.faults:
            return None
        try:
            image = open_cell(cell, 2 * max(size) if keep else 8)
        except UserError as error:
            listing.faults[row] = str(error.__cause__)
            return None
        return to_pixels(fit(image, size) if keep else image.resize((32, 32)))

    has_colour, pixels, contrast = False, {}, 0
    lengths: list[int] = []
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, count, 256):
            rows = range(start, min(start + 256, count))
            cells = listing.cells(rows)
            lengths += map(_length, cells)
            are_tiny = all(0 < len(cell.get("bytes") or b"") < 4096 for cell in cells)
            each = map if are_tiny else pool.map  # For tiny images, threads would cost more.
            for row, found in zip(rows, each(check, rows, cells), strict=True):
                has_colour |= found is not None and found.shape[2] == 3
                if found is not None and contrast < 32:
                    contrast = max(contrast, int(np.ptp(found)))
                if keep and found is not None:
                    pixels[row] = found
    sound = [row for row in range(count) if row not in listing.faults]
    if sound and contrast < 32:
        log.warning(
            f"{listing.files[sound[0]]} and all others of its split are nearly blank. Are they "
            "12-bit values in 16-bit files, or white on a transparent ground?"
        )
    return Checked(listing, sound, has_colour, pixels if keep else None, lengths)


def _length(cell: dict[str, Any]) -> int:
    with suppress(OSError):
        return (
            len(cell.get("bytes") or b"")
            or Path(os.fsdecode(cell.get("path") or "")).stat().st_size
        )
    return 0


def find_classes(train: Checked) -> list[str]:
    """In the source's own order, or else sorted, with 2 before 10."""
    found = {label for label in train.labels if label is not None}
    classes = [name for name in dict.fromkeys(train.listing.order) if name in found]
    classes = classes or natural_sorted(found, dictionary_order=True)
    keys = {name: unicodedata.normalize("NFKC", name).casefold().rstrip(".,;") for name in classes}
    counts = Counter(keys.values())
    if alike := [name for name, key in keys.items() if counts[key] > 1]:
        log.warning(f"These classes look alike, and are kept apart: {alike}")
    return classes


def drop_unknown(split: Checked, classes: Sequence[str], *, needs_labels: bool) -> Checked:
    known, listing = set(classes), split.listing
    if needs_labels or any(split.labels):  # A split with no label at all is for predictions.
        for row, label in zip(split.rows, split.labels, strict=True):
            if label is None:
                listing.faults[row] = "has no label, or is in no class folder"
            elif label not in known:
                listing.faults[row] = f"has the class '{label}', which training does not have"
    return split.only([row for row in split.rows if row not in listing.faults])


def report_faults(listings: dict[str, Listing], *, skip_bad: bool) -> None:
    faults = [
        f"{each.files[row]} {fault}"
        for each in listings.values()
        for row, fault in sorted(each.faults.items())
    ]
    if not faults:
        return
    lines = "".join(f"\n  {fault}" for fault in faults[:20])
    if len(faults) > 20:
        lines += f"\n  ... and {len(faults) - 20} more"
    total = sum(len(each.files) for each in listings.values())
    if not skip_bad:
        raise UserError(
            f"{len(faults)} of {total} files cannot be used:{lines}\n"
            "Mend them, or go on without them with --data.skip_bad true."
        )
    log.warning(f"Skipping {len(faults)} of {total} files:{lines}")
    log.debug("\n".join(faults))


def _key(split: Checked, row: int) -> bytes:
    name = f"{split.listing.labels[row]}/{split.listing.files[row].rpartition('/')[2]}"
    return hashlib.sha256(clean(name).encode(errors="replace")).digest()


def _marks(split: Checked) -> list[str]:
    """One for each image's name, label and length, wherever it lies."""
    keys = (_key(split, row) + str(split.lengths[row]).encode() for row in split.rows)
    return sorted(hashlib.sha256(key).hexdigest()[:12] for key in keys)


def fingerprint(split: Checked) -> dict[str, str]:
    """A digest of all the images' marks, and a few of the marks, to know the data if it changes."""
    marks = _marks(split)
    return {
        "all": hashlib.sha256("".join(marks).encode()).hexdigest()[:16],
        "some": " ".join(marks[:16]),
    }


def is_training_data(split: Checked, stored: dict[str, str]) -> bool:
    """Whether this is, for the most part, what the model was trained on."""
    some = stored["some"].split()
    shared = len(set(some) & set(_marks(split))) / len(some)
    if shared and fingerprint(split) != stored:
        log.warning(
            "This data overlaps the training data but is not the same: "
            "some of what is scored may have been trained on."
        )
    return shared >= 0.5


def hold_out(split: Checked, share: float) -> tuple[Checked, Checked]:
    """That share of each class, chosen by name: so no seed changes it, and new photos barely do."""
    by_class: dict[str | None, list[int]] = {}
    for row, label in zip(split.rows, split.labels, strict=True):
        by_class.setdefault(label, []).append(row)
    held: set[int] = set()
    for rows in by_class.values():
        count = min(max(round(share * len(rows)), 1), len(rows) - 1)
        held.update(sorted(rows, key=lambda row: _key(split, row))[:count])
    return split.only([row for row in split.rows if row not in held]), split.only(sorted(held))
