"""Keep the images that are scored apart from those that are trained on."""

import hashlib
import logging
from collections import Counter, defaultdict
from typing import Any

from trainlib.errors import UserError
from trainlib.readers.images.scan import Split

log = logging.getLogger("trainlib")

_MOST_REMEMBERED = 2000  # Weights know this many of their training images by a checksum.


def split_for_training(splits: dict[str, Split], holdout: float | None) -> dict[str, str]:
    """Add a "val" to the splits if they lack one. Returns why any of them must not be scored."""
    if "val" in splits and holdout:
        log.info("There is a validation split, so data.holdout is not used.")
    elif "val" not in splits and holdout != 0:
        splits["train"], splits["val"] = hold_out(splits["train"], holdout or 0.1)
    return _leave_out_copies(splits)


def split_for_scoring(
    splits: dict[str, Split], holdout: float | None, info: dict[str, Any]
) -> dict[str, str]:
    """The same for mode eval. The data that the weights were trained on is split as it was then."""
    trained = set(info.get("_trained_images", "").split())
    if not trained:
        return _split_for_older_weights(splits, holdout, info["training_data"])
    if whole := splits.pop("all", None):
        is_own = len(trained.intersection(_checksums(whole))) > len(trained) / 2
        splits["train" if is_own else "val"] = whole
    if "train" not in splits and "test" in splits:
        splits.setdefault("val", splits["test"])
    refusals = split_for_training(splits, holdout) if "train" in splits else {}
    for name in splits.keys() - {"train"}:
        pairs = zip(splits[name].rows, _checksums(splits[name]), strict=True)
        if rows := [row for row, checksum in pairs if checksum in trained]:
            refusals[name] = _refusal(name, f"images such as {splits[name].index.files[rows[0]]}")
            splits.setdefault("train", splits[name])
    return refusals


def _split_for_older_weights(
    splits: dict[str, Split], holdout: float | None, stored: dict[str, str]
) -> dict[str, str]:
    """These have only a `fingerprint`. Their run validated on test, and let copies part."""
    source = splits.get("all") or splits.get("train")
    is_own = source is not None and fingerprint(source) == stored
    if whole := splits.pop("all", None):
        splits["train" if is_own else "val"] = whole
    test = splits.get("test")
    if test and ("train" not in splits or (any(test.labels) and not holdout)):
        splits.setdefault("val", test)
    if "val" not in splits and "train" in splits:
        splits["train"], splits["val"] = hold_out(splits["train"], holdout or 0.1, by_name=True)
    refusals = _leave_out_copies(splits) if "train" in splits else {}
    is_of_source = source and "val" in splits and splits["val"].index is source.index
    if source and is_of_source and not is_own and set(stored["some"].split()) & set(_marks(source)):
        refusals["val"] = _refusal("val", "images")
        splits.setdefault("train", source)
    return refusals


def _refusal(split: str, images: str) -> str:
    return (
        f"'{split}' holds {images} that the model is trained on, so its score would be too high. "
        "Score other images, or the run's data as it was then. To score trained images on "
        "purpose, pass --eval.split train."
    )


def _leave_out_copies(splits: dict[str, Split]) -> dict[str, str]:
    """A split that has nothing but copies of training images is refused."""
    trained, refusals = set(splits["train"].found("look")), {}
    for name, split in splits.items():
        if name == "train" or not any(split.labels):
            continue
        pairs = zip(split.rows, split.found("look"), strict=True)
        if not (rows := [row for row, look in pairs if look not in trained]):
            refusals[name] = _refusal(name, "only copies of images")
        elif copies := len(split.rows) - len(rows):
            log.info(f"Leaving out {copies:,} image(s) of {name} that are also in train.")
            splits[name] = split.only(rows)
    return refusals


def hold_out(split: Split, share: float, *, by_name: bool = False) -> tuple[Split, Split]:
    """That share of each class, chosen by name: so no seed changes it, and new photos barely do.

    Unless `by_name` alone, an image takes its copies along. Each class keeps one to train on.
    """
    log.info(f"There is no validation split: holding out {share:.0%} of each class.")
    labels = split.index.labels
    by_class: dict[str | None, list[int]] = defaultdict(list)
    by_look: dict[bytes | int, list[int]] = defaultdict(list)
    copies: dict[int, list[int]] = {}  # Identical images share one list.
    for row, look in zip(split.rows, split.found("look"), strict=True):
        by_class[labels[row]].append(row)
        copies[row] = by_look[row if by_name else look]
        copies[row].append(row)

    held: set[int] = set()
    left = Counter(split.labels)
    for label, rows in by_class.items():
        count = max(round(share * len(rows)), 1)
        # An image with very many copies, such as a placeholder, would crowd the others out.
        order = {row: (len(copies[row]) > count, split.index.name_hashes[row]) for row in rows}
        for row in sorted(rows, key=order.__getitem__):
            if left[label] <= len(rows) - count:
                break
            taken = Counter(labels[copy] for copy in copies[row])
            if all(left[each] > number for each, number in taken.items()):
                held.update(copies[row])
                left.subtract(taken)
            copies[row].clear()  # It is settled for all of them.
    if not held and len(by_class) < len(split.rows):
        raise UserError(
            "No image can be held out for validation, since those of each class are identical. "
            "Add others, or train without validation: --data.holdout 0."
        )
    return split.only([row for row in split.rows if row not in held]), split.only(sorted(held))


def remember(train: Split) -> str:
    """Checksums by which to know the trained images again: all, or a random sample of them."""
    return " ".join(sorted(set(_checksums(train)))[:_MOST_REMEMBERED])


def _checksums(split: Split) -> list[str]:
    return [checksum[:6].hex() for checksum in split.found("checksum")]


def fingerprint(split: Split) -> dict[str, str]:
    """A digest of all the images' marks, and a few of the marks, to know the data if it changes."""
    marks = _marks(split)
    return {
        "all": hashlib.sha256("".join(marks).encode()).hexdigest()[:16],
        "some": " ".join(marks[:16]),
    }


def _marks(split: Split) -> list[str]:
    """One for each image's name, label and length, wherever it lies."""
    lengths, names = split.findings["length"].tolist(), split.index.name_hashes
    keys = (names[row] + str(lengths[row]).encode() for row in split.rows)
    return sorted(hashlib.sha256(key).hexdigest()[:12] for key in keys)
