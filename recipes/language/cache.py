"""Keep what a generator yields on the disk, so that it need not fit in memory or be made twice."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
from datasets.fingerprint import Hasher

from trainlib import UserError, hash_files
from trainlib.readers import tables


def cached(
    generate: Callable[[], Iterator[dict[str, Any]]],
    features: datasets.Features,
    *,
    key: Sequence[str | int],
    rows_in_memory: int,
) -> datasets.Dataset:
    """`key` must hold all that the rows depend on. The code that reads them is added to it."""
    code = hash_files(*sorted(Path(__file__).parent.glob("*.py")), tables.__file__)
    datasets.disable_progress_bars()
    try:
        return datasets.Dataset.from_generator(
            generate,
            features,
            fingerprint=Hasher.hash(repr([code, *key])),
            writer_batch_size=rows_in_memory,
        )
    except datasets.exceptions.DatasetGenerationError as error:
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        raise
