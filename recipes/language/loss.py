"""Batches of tokens, and the loss of predicting each next one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from trainlib.readers.text.dataset import PADDING, Sample

Batch = dict[str, Tensor]
# With these in its config, a model adds terms to its loss, such as one that balances its experts.
_OWN_TERMS = ("output_router_logits", "z_loss_coefficient")


def pad(blocks: Sequence[list[int] | Sample]) -> Batch:
    """Padding goes on the right, where no real token of a causal model can see it."""
    samples = [b if isinstance(b, dict) else Sample(tokens=b, labels=b) for b in blocks]
    tokens = pad_sequence([torch.tensor(sample["tokens"]) for sample in samples], True, PADDING)
    labels = pad_sequence([torch.tensor(sample["labels"]) for sample in samples], True, PADDING)
    return {
        "inputs": tokens[:, :-1].clamp(min=0),
        "targets": labels[:, 1:],
        "is_real": tokens[:, 1:] != PADDING,
    }


def count_items(batch: Batch) -> Tensor:
    return (batch["targets"] != PADDING).sum()


def compute_loss(model: Any, batch: Batch) -> Tensor | dict[str, Tensor]:
    config = model.config.get_text_config()
    if any(getattr(config, name, None) for name in _OWN_TERMS):
        return _models_own_loss(model, batch)
    # Not every model takes targets that are shifted already, so the plain loss is computed here.
    return _cross_entropy(model(input_ids=batch["inputs"], use_cache=False).logits, batch)


def _cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    loss = F.cross_entropy(logits.flatten(0, 1).float(), batch["targets"].flatten())
    return _zero_without_targets(loss, batch)


def _zero_without_targets(loss: Tensor, batch: Batch) -> Tensor:
    """A mean over no tokens is NaN. `build_data` makes no such sample, but an edited one may."""
    return torch.where(count_items(batch) > 0, loss, 0)


def _models_own_loss(model: Any, batch: Batch) -> Tensor | dict[str, Tensor]:
    output = model(
        input_ids=batch["inputs"],
        attention_mask=batch["is_real"].long(),  # Padding must not count as load on an expert.
        labels=batch["inputs"],  # It only asks for the loss: `shift_labels` takes its place.
        shift_labels=batch["targets"].contiguous(),
        use_cache=False,
    )
    loss = _zero_without_targets(output.loss, batch)
    if model.training:
        return loss
    return {"loss": loss, "cross_entropy": _cross_entropy(output.logits, batch)}


def compute_metrics(means: dict[str, float], outputs: Any) -> dict[str, float]:
    return {"perplexity": math.exp(min(means.get("cross_entropy", means["loss"]), 700))}
