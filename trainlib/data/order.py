"""The order of an epoch's samples."""

import torch
from torch import Tensor

from trainlib.seeding import derive_seed

# Lengths get this much relative noise before they are sorted, so that batches differ by epoch.
_JITTER = 0.05


def epoch_order(size: int, seed: int, epoch: int, shuffle: bool, weights: Tensor | None) -> Tensor:
    """Return the sample indices of one epoch. With weights, they are drawn with replacement."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "order", epoch))
    if weights is not None:  # By hand, since torch.multinomial stops at 2**24 samples.
        edges = weights.cumsum(0)
        draws = torch.rand(size, generator=generator, dtype=torch.float64) * edges[-1]
        return torch.searchsorted(edges[:-1], draws, right=True)
    return torch.randperm(size, generator=generator) if shuffle else torch.arange(size)


def grouped_by_length(
    order: Tensor, lengths: Tensor, batch_size: int, seed: int, epoch: int, shuffle: bool
) -> Tensor:
    """Return the indices of `order`, rearranged so that each batch's samples have similar lengths.

    A short last batch keeps the samples that it had, so `drop_last` leaves out no length more often
    than another.
    """
    generator = torch.Generator().manual_seed(derive_seed(seed, "lengths", epoch))
    in_full_batches = len(order) // batch_size * batch_size
    indices = order[:in_full_batches]
    keys = lengths[indices]
    if shuffle:
        noise = torch.rand(len(keys), generator=generator, dtype=keys.dtype)
        keys = keys * (1 + _JITTER * noise)
    batches = indices[keys.argsort(stable=True)].view(-1, batch_size)  # (steps, batch_size)
    if shuffle:
        batches = batches[torch.randperm(len(batches), generator=generator)]
    return torch.cat([batches.flatten(), order[in_full_batches:]])
