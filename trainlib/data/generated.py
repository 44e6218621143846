"""Data that is made as training goes."""

from collections.abc import Callable
from typing import Any

from trainlib.errors import UserError


class GeneratedData:
    """A dataset that is made as training goes. Give it either `batches` or `samples`.

    Args:
        generate: `generate(n)` returns a collated batch of n samples. What it draws from the global
            generators is fresh in each training epoch, and the same in each validation.
            It must not depend on the model: workers run ahead, with an old copy of it.
        batches: The length of an epoch in global batches.
        samples: The length of an epoch in samples.
    """

    def __init__(
        self,
        generate: Callable[[int], Any],
        *,
        batches: int | None = None,
        samples: int | None = None,
    ) -> None:
        if (batches is None) == (samples is None):
            raise UserError("GeneratedData takes either `batches` or `samples`.")
        self.generate = generate
        self.batches = batches
        self.samples = samples

    def __len__(self) -> int:
        """Return `batches` or `samples`, whichever was given."""
        return self.batches or self.samples or 0
