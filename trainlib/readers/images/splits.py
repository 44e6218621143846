"""From `data.path` to splits that are known to be valid: their classes and their faults."""

import logging
from collections.abc import Sequence
from typing import Any

from trainlib.errors import UserError, name_some
from trainlib.readers.images.crops import build_centre_crop
from trainlib.readers.images.dataset import Images
from trainlib.readers.images.holdout import (
    fingerprint,
    remember,
    split_for_scoring,
    split_for_training,
)
from trainlib.readers.images.index import Index, Labels
from trainlib.readers.images.resized import ResizedCopies
from trainlib.readers.images.scan import Split, native_size, refuse_blank, scan_splits
from trainlib.readers.images.sources import read_source
from trainlib.readers.labels import is_misspelt_split, odd_labels
from trainlib.readers.names import natural_sorted

log = logging.getLogger("trainlib")


def read_images(
    path: str,
    run_mode: str,
    info: dict[str, Any],
    *,
    size: int | tuple[int, int] | None = None,
    holdout: float | None = None,
    split_folders: bool | None = None,
    label_column: str | None = None,
    class_names: list[str] | None = None,
    skip_bad: bool = False,
    cache: bool = False,
    eval_crop: float | str | None = None,
) -> dict[str, Images]:
    """The splits by name, without augmentation. The keywords are the settings of docs/images.md.

    In modes eval and predict, `info` comes with the weights, and no training data is needed.
    """
    is_training, needs_labels = run_mode == "train", run_mode != "predict"
    if holdout is not None and not 0 <= holdout < 1:
        raise UserError(f"data.holdout must be at least 0 and below 1, not {holdout}.")
    if not is_training and "classes" not in info:
        raise UserError("These weights do not name their classes. Use those of a trainlib run.")
    indexes = read_source(path, Labels(label_column, needs_labels), split_folders)
    if "all" in indexes and (is_training or len(indexes) > 1) and "train" not in indexes:
        indexes["train"] = indexes.pop("all")
    if is_training and "train" not in indexes:
        raise UserError(f"{path} has no training split, only: {', '.join(indexes)}.")
    if needs_labels:
        _check_names(indexes, class_names)

    size = info.get("size") or size or native_size(indexes["train"])
    shape = (size, size) if isinstance(size, int) else (size[0], size[1])
    if min(shape) < 1:
        raise UserError(f"data.size must be at least 1, not {size}.")
    centre_crop = None if eval_crop is None else build_centre_crop(eval_crop, shape)
    copies = ResizedCopies(path, shape, writes=is_training) if cache else None
    splits = scan_splits(indexes, shape, copies)
    if is_training:
        refuse_blank(splits["train"])
        channels = max(splits["train"].found("channels"), default=1)
        info = {"classes": _classes(splits["train"]), "size": list(shape), "channels": channels}
    if needs_labels and info["classes"]:
        _mark_unknown_labels(splits, info["classes"])
    _report_faults(indexes, skip_bad=skip_bad)
    splits = {name: valid for name, split in splits.items() if (valid := split.valid()).rows}

    refusals: dict[str, str] = {}
    if is_training:
        if len(info["classes"]) < 2:
            raise UserError(
                f"Training needs 2 classes or more, and {path} has {len(info['classes'])}. Put "
                "each class's images in a folder of its own, or give each image's class in the "
                "column 'label' of a CSV file."
            )
        info["training_data"] = fingerprint(splits["train"])
        refusals = split_for_training(splits, holdout)
        info["_trained_images"] = remember(splits["train"])
    elif run_mode == "eval":
        refusals = split_for_scoring(splits, holdout, info)
    elif len(splits) == 1:  # In mode predict, nothing is held out.
        splits["val"] = splits.pop("all") if "all" in splits else next(iter(splits.values()))

    data = {}
    for name, split in splits.items():
        crop = None if is_training and name == "train" else centre_crop
        data[name] = Images(split, info, copies, crop, refusals.get(name))
    counts = ", ".join(f"{len(images):,} {name}" for name, images in sorted(data.items()))
    look = f"{shape[0]}x{shape[1]}, {'colour' if info['channels'] == 3 else 'grey'}"
    names = name_some(info["classes"], 4)
    log.info(f"{'images':<11}{counts}; {look}; {len(info['classes'])} classes: {names}")
    return data


def _check_names(indexes: dict[str, Index], classes: list[str] | None) -> None:
    """Mark the rows of a misspelt split, and give numbered labels the names of the `classes`."""
    for split, index in indexes.items():
        if is_misspelt_split(split):
            fault = f"is in the split '{split}', which seems to be a typo for train, val or test"
            index.faults = dict.fromkeys(range(len(index.files)), fault)
        if classes:
            by_number = {str(number): name for number, name in enumerate(classes)}
            index.labels = [label and by_number.get(label, label) for label in index.labels]
            index.order = classes
            if unnamed := set(filter(None, index.labels)) - set(classes):
                raise UserError(f"data.class_names has no name for the label '{min(unnamed)}'.")


def _classes(train: Split) -> list[str]:
    """Those that the source or the user declares, or else the labels that are not odd, sorted."""
    index, found = train.index, set(filter(None, train.labels))
    if index.order:
        return [name for name in dict.fromkeys(index.order) if name in found]
    odd = odd_labels(train.labels, are_cells=index.has_label_cells)
    for row, label in zip(train.rows, train.labels, strict=True):
        if label in odd:
            index.faults[row] = (
                f"has the label '{label}', which {odd[label]} (if it is a class, list all the "
                "classes in data.class_names)"
            )
    return natural_sorted(found - odd.keys(), dictionary_order=True)


def _mark_unknown_labels(splits: dict[str, Split], classes: Sequence[str]) -> None:
    known = set(classes)
    for name, split in splits.items():
        if name not in ("train", "val", "all") and not any(split.labels):
            continue  # It is for predictions.
        for row, label in zip(split.rows, split.labels, strict=True):
            if label is None:
                split.index.faults[row] = "has no label, or is in no class folder"
            elif label not in known:
                fault = f"has the class '{label}', which training does not have"
                split.index.faults.setdefault(row, fault)


def _report_faults(indexes: dict[str, Index], *, skip_bad: bool) -> None:
    faults = [
        f"{index.files[row]} {fault}"
        for index in indexes.values()
        for row, fault in sorted(index.faults.items())
    ]
    count = f"{len(faults)} of {sum(len(index.files) for index in indexes.values())} files"
    lines = "".join(f"\n  {fault}" for fault in faults[:20]) + "\n  ..." * (len(faults) > 20)
    if faults and not skip_bad:
        raise UserError(
            f"{count} cannot be used:{lines}\nFix them, or skip them with --data.skip_bad true."
        )
    if faults:
        log.info(f"Skipping {count}:{lines}")
        log.debug("\n".join(faults))
