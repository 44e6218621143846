"""Private parts of the streams of `datasets`."""

from typing import Any


def has_format(stream: Any) -> bool:
    """Whether `with_format` was called on a `datasets` stream."""
    return bool(stream._formatting)


def is_split_by_node(stream: Any) -> bool:
    """Whether `split_dataset_by_node` has left only a part of a `datasets` stream."""
    return bool(stream._distributed and stream._distributed.world_size > 1)


def skips_or_takes(stream: Any) -> bool:
    """Whether `skip` or `take` is among the stages of a `datasets` stream."""
    return _has_stage(stream, "SkipExamplesIterable", "TakeExamplesIterable")


def has_shuffle_buffer(stream: Any) -> bool:
    """Whether `shuffle` is among the stages of a `datasets` stream."""
    return _has_stage(stream, "BufferShuffledExamplesIterable")


def _has_stage(stream: Any, *class_names: str) -> bool:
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
