"""Samples of tokens as a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from trainlib.readers.text.dataset import PADDING, Sample

from .packing import pack

Batch = dict[str, Tensor]


def pad(blocks: Sequence[list[int] | Sample]) -> Batch:
    """Padding goes on the right, where no real token of a causal model can see it.

    The indices are worked out here, since on a GPU the host would have to wait for them. So to
    change tokens or labels, change the samples before this call, and not the batch after it.
    """
    samples = [b if isinstance(b, dict) else Sample(tokens=b, labels=b) for b in blocks]
    tokens = pad_sequence([torch.tensor(sample["tokens"]) for sample in samples], True, PADDING)
    labels = pad_sequence([torch.tensor(sample["labels"]) for sample in samples], True, PADDING)
    return {
        "inputs": tokens[:, :-1].clamp(min=0),
        "targets": labels[:, 1:],
        "is_real": tokens[:, 1:] != PADDING,
        "scored": (labels[:, 1:] != PADDING).nonzero().T,  # Each target's sample and position.
        **pack([sample["tokens"][:-1] for sample in samples]),
    }


def count_items(batch: Batch) -> Tensor:
    return (batch["targets"] != PADDING).sum()


def round_up(size: int) -> int:
    """To a power of two."""
    return max(64, 1 << (size - 1).bit_length())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def in_few_shapes(batch: Batch, longest: int) -> Batch:
    """Pad further, since `torch.compile` compiles each shape anew, and gives up after eight."""

    def widen(name: str, size: int) -> Tensor:
        value = PADDING if name == "targets" else 0
        return F.pad(batch[name], (0, size - batch[name].size(1)), value=value).contiguous()

    samples, length = batch["inputs"].shape
    length = max(length, min(round_up(length), longest))
    tokens = min(round_up(batch["places"].size(1)), samples * length)
    wider = {name: widen(name, length) for name in ("inputs", "targets", "is_real", "slots")}
    return batch | wider | {"places": widen("places", tokens)}
