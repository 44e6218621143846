"""One step's global batch: how it is cut into micro-batches, and which process gets them."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from trainlib.data.nested import to_device
from trainlib.distributed.processes import world_size
from trainlib.errors import UserError
from trainlib.seeding import derive_seed, is_cpu, seed_generators


class NoData:
    """The data of a micro-batch whose samples were all None, if they could not be collated."""


@dataclass(slots=True)
class MicroBatch:
    """The samples of one forward pass."""

    data: Any  # What the collate function returned. Before they are fetched: the samples' indices.
    samples: int  # 0 for a filler, which only keeps this process in step with the others.
    number: int  # Its place in the run, whichever process gets it.
    dropped: int = 0  # The samples that the collate function has left out.
    indices: Tensor | None = None  # Those that an indexed dataset was asked for.

    def data_on(self, device: torch.device) -> Any:
        return self.data if is_cpu(device) else to_device(self.data, device)

    def count(self, count_items: Callable[[Any], Any] | None) -> float:
        """How many items its means are over."""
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
        if getattr(items, "ndim", 0) or not hasattr(items, "__float__") or not float(items) >= 0:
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
    return -(-dividend // divisor)
