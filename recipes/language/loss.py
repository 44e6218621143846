"""Batches of tokens, and the loss of predicting each next one."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

Batch = dict[str, Tensor]
PADDING = -100  # As a target. cross_entropy leaves it out.
# With these in its config, a model adds terms to its loss, such as one that balances its experts.
_OWN_TERMS = ("output_router_logits", "z_loss_coefficient")


def pad(blocks: list[list[int]]) -> Batch:
    """Padding goes on the right, where no real token of a causal model can see it."""
    tokens = pad_sequence([torch.tensor(b) for b in blocks], True, PADDING)
    return {
        "inputs": tokens[:, :-1].clamp(min=0),
        "targets": tokens[:, 1:],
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
    return F.cross_entropy(logits.flatten(0, 1).float(), batch["targets"].flatten())


def _models_own_loss(model: Any, batch: Batch) -> Tensor | dict[str, Tensor]:
    output = model(
        input_ids=batch["inputs"],
        attention_mask=batch["is_real"].long(),  # Padding must not count as load on an expert.
        labels=batch["inputs"],  # It only asks for the loss: `shift_labels` takes its place.
        shift_labels=batch["targets"].contiguous(),
        use_cache=False,
    )
    loss: Tensor = output.loss
    if model.training:
        return loss
    return {"loss": loss, "cross_entropy": _cross_entropy(output.logits, batch)}


def compute_metrics(means: dict[str, float], outputs: Any) -> dict[str, float]:
    return {"perplexity": math.exp(min(means.get("cross_entropy", means["loss"]), 700))}
