"""Samples of tokens as a batch."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from trainlib.llm import pack
from trainlib.readers.text.dataset import PADDING, Sample

Batch = dict[str, Tensor]
_BY_POSITION, _BY_TOKEN = ("inputs", "targets", "is_real", "slots"), ("places", "scored")
_FILLER = {"inputs": 0, "targets": PADDING, "is_real": 0, "slots": 0, "places": 0, "scored": -1}


def pad(blocks: Sequence[list[int] | Sample]) -> Batch:
    """Padding goes on the right, where no real token of a causal model can see it.

    To change tokens or labels, change the samples before this call, and not the batch after it.
    """
    samples = [b if isinstance(b, dict) else Sample(tokens=b, labels=b) for b in blocks]
    tokens = pad_sequence([torch.tensor(sample["tokens"]) for sample in samples], True, PADDING)
    labels = pad_sequence([torch.tensor(sample["labels"]) for sample in samples], True, PADDING)
    batch = {
        "inputs": tokens[:, :-1].clamp(min=0),
        "targets": labels[:, 1:],
        "is_real": tokens[:, 1:] != PADDING,
    }
    batch = with_indices(batch)
    return _widened(batch) | batch  # torch.compile also heeds the shape of the first entry.


def with_indices(batch: Batch) -> Batch:
    """They are worked out with the batch, since on a GPU the host would have to wait for them.

    A batch that has them is returned as it is, unless it has been cut since, as a replay does.
    """
    inputs = batch["inputs"]
    if "indexed" in batch and batch["indexed"].shape[1:] == inputs.shape:
        return batch
    rows = zip(inputs.tolist(), batch["is_real"].sum(1).tolist(), strict=True)
    indices = {
        "indexed": torch.empty(0, *inputs.shape),  # Only its shape counts.
        "scored": (batch["targets"] != PADDING).nonzero(),  # Each target's sample and position.
        **pack([tokens[:length] for tokens, length in rows]),
    }
    return batch | {name: index.to(inputs.device) for name, index in indices.items()}


def count_items(batch: Batch) -> Tensor:
    return (batch["targets"] != PADDING).sum()


def _widened(batch: Batch) -> Batch:
    """Copies that are padded to powers of two, for `in_few_shapes`."""

    def widen(names: tuple[str, ...], dim: int) -> Iterator[tuple[str, Tensor]]:
        size = max(64, 1 << (max(batch[name].size(dim) for name in names) - 1).bit_length())
        for name in names:
            more = (0, 0) * (1 - dim) + (0, size - batch[name].size(dim))
            yield f"wide_{name}", F.pad(batch[name], more, value=_FILLER[name])

    return dict([*widen(_BY_POSITION, 1), *widen(_BY_TOKEN, 0)])


def in_few_shapes(batch: Batch, longest: int | None) -> Batch:
    """For `torch.compile`, which compiles each shape anew, and gives up after eight."""
    by_position = {name: batch[f"wide_{name}"][:, :longest] for name in _BY_POSITION}
    most_tokens = by_position["inputs"].numel()
    return by_position | {name: batch[f"wide_{name}"][:most_tokens] for name in _BY_TOKEN}
