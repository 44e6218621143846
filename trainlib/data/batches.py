"""The records of one step's data: a global batch, and the micro-batches that it is cut into."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from trainlib.data.nested import to_device
from trainlib.distributed.processes import world_size
from trainlib.errors import UserError
from trainlib.seeding import derive_seed, device_type, seed_generators


class NoData:
    """Stands for a micro-batch's data if all its samples were None and collating them failed.

    The class itself is the marker, so that it keeps its identity when a worker pickles it.
    """


@dataclass(slots=True)
class MicroBatch:
    """The samples of one forward pass.

    Args:
        data: What the collate function returned. Until the micro-batch is fetched, it holds the
            samples' indices or, for a stream, the uncollated samples.
        samples: The number of samples. It is 0 for a filler: a micro-batch that counts for nothing,
            and only gives this process as many forward passes as the others have.
        number: The micro-batch's number in the run, whichever process gets it.
        dropped: The number of samples that the collate function has left out.
        indices: The indices that the dataset was asked for, if it has an index.
    """

    data: Any
    samples: int
    number: int
    dropped: int = 0
    indices: Tensor | None = None

    def data_on(self, device: torch.device) -> Any:
        """Return the data, moved to the device."""
        return self.data if device_type(device) == "cpu" else to_device(self.data, device)

    def count(self, count_items: Callable[[Any], Any] | None) -> float:
        """Return the number of items that the loss is a mean over: by default, the samples.

        On several processes, only this one knows that its collate function has dropped samples. The
        step's total is then right only if it is a sum of `count_items`, which needs data to count.
        Without that function or without data, this raises a `UserError`.
        """
        if self.dropped and world_size() > 1 and (count_items is None or self.data is NoData):
            raise UserError(
                f"The collate function has left out {self.dropped} of a micro-batch's "
                f"{self.dropped + self.samples} samples. On several processes, count_items(batch) "
                "must then say how many it holds, and each process needs at least one. Add that "
                "function, or take those samples out of the dataset."
            )
        if count_items is None or not self.samples:
            return self.samples
        items = count_items(self.data)
        is_number = hasattr(items, "__float__") and not getattr(items, "ndim", 0)
        if not (is_number and float(items) >= 0):  # This also refuses NaN.
            raise UserError(f"count_items must return one number, 0 or more, not {items!r}.")
        return float(items)


@dataclass(slots=True)
class GlobalBatch:
    """This process's part of the samples of one step, as a loader from `build_loader` yields it.

    Args:
        micro_batches: One for each forward pass, with the collated samples as its `data`. Every
            process has equally many: one that runs short gets a filler, whose `samples` is 0.
        samples: The number of samples on all processes together.
        number: The number of the step's first micro-batch, counted over the whole run.
        seed: The step's seeds are derived from it. None leaves the random generators alone.
        uses: The updates made from this batch so far, so that a second one draws other numbers.
        items: The sum of `count_items` over all processes, once a step has counted them.
        outputs: Each micro-batch's outputs, under its number, if a hook has asked for them.
    """

    micro_batches: list[MicroBatch]
    samples: int
    number: int = 0
    seed: int | None = None
    uses: int = 0
    _: KW_ONLY
    items: float | None = None
    outputs: dict[int, dict[Any, Any]] | None = None

    def reseed(self, purpose: str, device: torch.device, micro: MicroBatch | None = None) -> None:
        """Seed the global random generators from this batch's place in the run.

        Args:
            purpose: Any name. Different purposes get different random numbers.
            device: The device whose generator is seeded too.
            micro: The micro-batch to seed for. Without it, all processes get the same seed.
        """
        if self.seed is not None:
            number = self.number if micro is None else micro.number
            seed_generators(derive_seed(self.seed, f"{purpose}/{self.uses}", number), device)


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide, and round up."""
    return -(-dividend // divisor)
