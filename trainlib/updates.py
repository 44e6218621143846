"""Count the steps that optimizers really make, in loops that are not ours."""

from collections import Counter
from functools import cache

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook


@cache
def update_counts() -> Counter[int | None]:
    """The steps since its first call: under each optimizer's id, and all of them under None."""
    counts = Counter[int | None]()

    def count(optimizer: Optimizer, *_: object) -> None:
        counts[None] += 1
        counts[id(optimizer)] += 1

    register_optimizer_step_post_hook(count)
    return counts
