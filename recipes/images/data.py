"""`build_data`: from `data.path` to splits that are known to be sound."""

import logging
from pathlib import Path
from typing import Any

from trainlib import UserError

from .augment import Augment
from .centre_crop import build_crop
from .dataset import Images
from .reading.cache import key_of
from .reading.checking import Checked, check_images, native_size, refuse_blank
from .reading.holdout import fingerprint, remember, split_for_scoring, split_for_training
from .reading.listing import Labels, Listing
from .reading.resized import ResizedCopies
from .reading.sources import read_source
from .reading.splits import (
    drop_odd_labels,
    drop_unknown,
    find_classes,
    mark_misspelt_splits,
    report_faults,
)

log = logging.getLogger("trainlib")

SAMPLE = Path(__file__).parent / "sample"


def build_data(
    info: dict[str, Any],
    run_mode: str,
    path: str | None = None,  # Default: the bundled sample of Fashion-MNIST.
    size: int | tuple[int, int] | None = None,  # Default: their own up to 64 pixels, or else 64.
    holdout: float | None = None,  # With no val split, the share of train to validate on: 0.1.
    split_folders: bool | None = None,  # Whether train/ is a split. Default: by what it holds.
    label_column: str | None = None,
    class_names: list[str] | None = None,  # For labels that are the numbers 0, 1, ...
    skip_bad: bool = False,
    balance: bool = False,  # Draw each class equally often.
    crop: float = 1.0,  # The smallest share of the area that a random crop keeps.
    shift: int = 0,  # Pad by this many pixels, and crop back at random.
    flip: bool = False,
    erase: float = 0.0,  # The chance that a random box is erased.
    mixup: float = 0.0,  # The alpha of its Beta distribution, such as 0.2.
    cutmix: float = 0.0,  # Likewise, such as 1.
    policy: str | None = None,  # randaugment, trivialaugment, ..., or timm's rand-m9-mstd0.5.
    cache: bool = False,  # Keep resized images on the disk, and decode no photo twice.
    eval_crop: float | str | None = None,  # Score the middle 0.875, or as this timm model does.
) -> dict[str, Images]:
    """In modes eval and predict, `info` comes with the weights, and no training data is needed."""
    is_training = run_mode == "train"
    augment = Augment(crop, shift, flip, erase, mixup, cutmix, policy) if is_training else Augment()
    if holdout is not None and not 0 <= holdout < 1:
        raise UserError(f"data.holdout must be at least 0 and below 1, not {holdout}.")
    if not is_training and "classes" not in info:
        raise UserError("These weights do not name their classes. Use those of a trainlib run.")
    listings = read_source(
        path or str(SAMPLE), Labels(label_column, run_mode != "predict"), split_folders
    )
    if "all" in listings and (is_training or len(listings) > 1) and "train" not in listings:
        listings["train"] = listings.pop("all")
    if is_training and "train" not in listings:
        raise UserError(f"{path} has no training split, only: {', '.join(listings)}.")
    for listing in listings.values() if class_names and run_mode != "predict" else ():
        _name_classes(listing, class_names or [])
    if run_mode != "predict":
        mark_misspelt_splits(listings)

    keys = {name: key_of(listing) for name, listing in listings.items()}
    size = info.get("size") or size or native_size(listings["train"], keys["train"])
    shape = (size, size) if isinstance(size, int) else (size[0], size[1])
    if min(shape) < 1:
        raise UserError(f"data.size must be at least 1, not {size}.")
    centre_crop = None if eval_crop is None else build_crop(eval_crop, shape)
    copies = ResizedCopies(path or str(SAMPLE), shape, writes=is_training) if cache else None
    splits = _check_splits(listings, shape, keys, copies)
    if is_training:
        refuse_blank(splits["train"])
        splits["train"] = drop_odd_labels(splits["train"])
        channels = 3 if splits["train"].has_colour else 1
        info = {"classes": find_classes(splits["train"]), "size": list(shape), "channels": channels}
    for name, split in splits.items() if run_mode != "predict" and info["classes"] else ():
        splits[name] = drop_unknown(
            split, info["classes"], needs_labels=name in ("train", "val", "all")
        )
    report_faults(listings, skip_bad=skip_bad)
    if is_training:
        if not info["classes"] and splits["train"].listing.has_label_cells:
            raise UserError(f"The table in {path} gives no labels. It needs a column 'label'.")
        if len(info["classes"]) < 2:
            raise UserError(
                f"Training needs 2 classes or more, and {path} has {len(info['classes'])}. "
                "Put each class's images in a folder of its own, or pass a CSV of file and label."
            )
        info["training_data"] = fingerprint(splits["train"])
    splits = {name: split for name, split in splits.items() if split.rows}
    refusals: dict[str, str] = {}
    if is_training:
        refusals = split_for_training(splits, holdout)
        info["_trained_images"] = remember(splits["train"])
    elif run_mode == "eval":
        refusals = split_for_scoring(splits, holdout, info)
    elif len(splits) == 1:  # In mode predict, nothing is held out.
        splits["val"] = splits.pop("all") if "all" in splits else next(iter(splits.values()))

    data = {}
    for name, split in splits.items():
        if is_training and name == "train":
            data[name] = Images(split, info, augment, copies)
        else:
            data[name] = Images(split, info, Augment(), copies, centre_crop=centre_crop)
        data[name].refusal = refusals.get(name)
    if balance and is_training:
        data["train"].balance()
    counts = ", ".join(f"{len(images):,} {name}" for name, images in sorted(data.items()))
    look = f"{shape[0]}x{shape[1]}, {'colour' if info['channels'] == 3 else 'grey'}"
    names = ", ".join(info["classes"][:4]) + ", ..." * (len(info["classes"]) > 4)
    log.info(f"{'images':<11}{counts}; {look}; {len(info['classes'])} classes: {names}")
    return data


def _check_splits(
    listings: dict[str, Listing],
    size: tuple[int, int],
    keys: dict[str, str | None],
    copies: ResizedCopies | None,
) -> dict[str, Checked]:
    if copies and copies.writes:
        copies.claim()
    splits = {name: check_images(each, size, keys[name], copies) for name, each in listings.items()}
    if copies and copies.writes:
        copies.keep_only(c for split in splits.values() for c in split.findings.sound_checksums())
    return splits


def _name_classes(listing: Listing, names: list[str]) -> None:
    by_number = {str(number): name for number, name in enumerate(names)}
    listing.labels = [by_number.get(label, label) if label else None for label in listing.labels]
    if unnamed := set(listing.labels) - {None, *names}:
        raise UserError(f"data.class_names has no name for the label '{min(map(str, unnamed))}'.")
    listing.order = names
