"""Private parts of the streams of `datasets`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datasets import IterableDataset


def has_format(stream: "IterableDataset") -> bool:
    """Return whether `with_format` was called on a `datasets` stream."""
    return bool(stream._formatting)


def is_split_by_node(stream: "IterableDataset") -> bool:
    """Return whether `split_dataset_by_node` has left only a part of a `datasets` stream."""
    return bool(stream._distributed and stream._distributed.world_size > 1)


def skips_or_takes(stream: "IterableDataset") -> bool:
    """Return whether `skip` or `take` is among the stages of a `datasets` stream."""
    return _has_stage(stream, "SkipExamplesIterable", "TakeExamplesIterable")


def has_shuffle_buffer(stream: "IterableDataset") -> bool:
    """Return whether `shuffle` is among the stages of a `datasets` stream."""
    return _has_stage(stream, "BufferShuffledExamplesIterable")


def _has_stage(stream: "IterableDataset", *class_names: str) -> bool:
    """Return whether any stage of a `datasets` stream is of one of the named classes."""
    from datasets import iterable_dataset

    # Looked up, and not compared as text: a wrong "no" would lose samples, so a rename must raise.
    classes = tuple(getattr(iterable_dataset, name) for name in class_names)
    pending = [stream._ex_iterable]
    while pending:
        stage = pending.pop()
        if isinstance(stage, classes):
            return True
        if hasattr(stage, "ex_iterable"):
            pending.append(stage.ex_iterable)
        pending += getattr(stage, "ex_iterables", [])
    return False
