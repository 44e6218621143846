"""Data that is made as training goes."""

from collections.abc import Callable
from typing import Any

from trainlib.errors import UserError


class GeneratedData:
    """A dataset that is made as training goes: `generate(n)` returns a whole batch of n samples.

    An epoch is `batches` global batches, or else `samples` samples. Whatever `generate` draws from
    the global generators is fresh in each training epoch, and the same in each validation.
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
        self.generate, self.batches, self.samples = generate, batches, samples

    def __len__(self) -> int:
        """The count that was given, in its own unit."""
        return self.batches or self.samples or 0
