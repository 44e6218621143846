"""From checked listings to the splits of a run: classes, faults, and validation."""

import hashlib
import json
import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence

from trainlib import UserError, natural_sorted

from .checking import Checked
from .label_cells import warn_of_odd_labels
from .listing import Listing

log = logging.getLogger("trainlib")


def find_classes(train: Checked) -> list[str]:
    """In the source's own order, or else sorted, with 2 before 10."""
    found = {label for label in train.labels if label is not None}
    classes = [name for name in dict.fromkeys(train.listing.order) if name in found]
    classes = classes or natural_sorted(found, dictionary_order=True)
    keys = {name: unicodedata.normalize("NFKC", name).casefold().rstrip(".,;") for name in classes}
    counts = Counter(keys.values())
    if alike := [name for name, key in keys.items() if counts[key] > 1]:
        log.warning(f"These classes look alike, and are kept apart: {alike}")
    if train.listing.has_label_cells and not train.listing.order:
        warn_of_odd_labels(train.labels)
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


def hash_content(split: Checked, classes: Sequence[str]) -> str:
    """A checksum of the split's images and labels in their order, and of the classes' ids."""
    sha = hashlib.sha256(json.dumps([split.labels, classes]).encode())
    sha.update(split.findings.checksums[split.rows].tobytes())
    return sha.hexdigest()[:32]


def _marks(split: Checked) -> list[str]:
    """One for each image's name, label and length, wherever it lies."""
    lengths, names = split.findings.lengths.tolist(), split.listing.name_hashes
    keys = (names[row] + str(lengths[row]).encode() for row in split.rows)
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
        held.update(sorted(rows, key=split.listing.name_hashes.__getitem__)[:count])
    return split.only([row for row in split.rows if row not in held]), split.only(sorted(held))
