"""From checked listings to the splits of a run: their classes and their faults."""

import hashlib
import json
import logging
from collections.abc import Sequence

from trainlib import UserError, natural_sorted

from .checking import Checked
from .label_cells import odd_labels
from .listing import Listing, is_misspelt_split

log = logging.getLogger("trainlib")


def mark_misspelt_splits(listings: dict[str, Listing]) -> None:
    """Their rows would be left out of the split that was meant."""
    for name in filter(is_misspelt_split, listings):
        fault = f"is in the split '{name}', which seems to be a slip for train, val or test"
        listings[name].faults = dict.fromkeys(range(len(listings[name].files)), fault)


def drop_odd_labels(train: Checked) -> Checked:
    """Classes that the source or `data.class_names` declares are taken as they are."""
    listing = train.listing
    odd = {} if listing.order else odd_labels(train.labels, are_cells=listing.has_label_cells)
    for row, label in zip(train.rows, train.labels, strict=True):
        if label in odd:
            listing.faults[row] = (
                f"has the label '{label}', which {odd[label]} (if it is a class, list all the "
                "classes in data.class_names)"
            )
    return train.only([row for row in train.rows if row not in listing.faults])


def find_classes(train: Checked) -> list[str]:
    """In the source's own order, or else sorted, with 2 before 10."""
    found = {label for label in train.labels if label is not None}
    classes = [name for name in dict.fromkeys(train.listing.order) if name in found]
    return classes or natural_sorted(found, dictionary_order=True)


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
    log.info(f"Skipping {len(faults)} of {total} files:{lines}")
    log.debug("\n".join(faults))


def hash_content(split: Checked, classes: Sequence[str]) -> str:
    """A checksum of the split's images and labels in their order, and of the classes' ids."""
    sha = hashlib.sha256(json.dumps([split.labels, classes]).encode())
    sha.update(split.findings.checksums[split.rows].tobytes())
    return sha.hexdigest()[:32]
