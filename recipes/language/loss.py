"""The loss of predicting each next token. It computes only what that needs."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from trainlib.llm import InFp32, allow_packing, packed_inputs
from trainlib.readers.text.dataset import PADDING

from .batches import Batch, count_items, in_few_shapes, with_indices

# With these in its config, a model adds terms to its loss, such as one that balances its experts.
_OWN_TERMS = ("output_router_logits", "z_loss_coefficient")
_MOST_LOGITS = 2**26  # At a time. In fp32, they take 256 MB.


def compute_loss(model: Any, batch: Batch) -> Tensor | dict[str, Tensor]:
    if torch.compiler.is_compiling():
        batch = in_few_shapes(batch, getattr(model, "longest_sample", None))
    else:
        batch = with_indices(batch)
    if any(getattr(model.config.get_text_config(), name, None) for name in _OWN_TERMS):
        return _models_own_loss(model, batch)

    is_packed = batch["inputs"].size(1) <= getattr(model, "packs_up_to", 0)
    inputs = {"input_ids": batch["inputs"]}
    if is_packed:
        inputs = packed_inputs(batch["inputs"], batch["places"], batch["slots"])
    if getattr(model, "has_separate_head", False):
        states = model.get_decoder()(**inputs, use_cache=False).last_hidden_state
    else:
        states = model(**inputs, use_cache=False).logits

    sample, position = batch["scored"].T
    targets = batch["targets"][sample, position].masked_fill(sample < 0, PADDING)
    rows = batch["slots"][sample, position] if is_packed else sample * states.size(1) + position
    return _cross_entropy(model, states.flatten(0, 1).index_select(0, rows.clamp(min=0)), targets)


def _cross_entropy(model: Any, states: Tensor, targets: Tensor) -> Tensor:
    """In parts. The backward pass computes the logits of all but the last part again."""

    def summed(states: Tensor, targets: Tensor) -> Tensor:
        logits = _logits(model, states) if getattr(model, "has_separate_head", False) else states
        return F.cross_entropy(logits.float(), targets, reduction="sum")

    size = max(1, _MOST_LOGITS // model.config.get_text_config().vocab_size)
    *earlier, last = zip(states.split(size), targets.split(size), strict=True)
    sums = [checkpoint(summed, *part, use_reentrant=False) for part in earlier] + [summed(*last)]
    return torch.stack(sums).sum() / (targets != PADDING).sum().clamp(min=1)


def _logits(model: Any, hidden: Tensor) -> Tensor:
    logits: Tensor = model.get_output_embeddings()(hidden)
    if cap := getattr(model.config.get_text_config(), "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return logits


@torch.no_grad()
def find_shortcuts(model: Any) -> None:
    """Try which of `compute_loss`'s shortcuts give this model's own logits, and note them on it."""
    with InFp32():  # In bf16, rounding alone moves the logits by up to a tenth.
        model.has_separate_head = _has_separate_head(model.eval())
        allow_packing(model)


@torch.no_grad()
def is_causal(model: Any) -> bool:
    """Return False if a later token changes the logits at an earlier one."""
    inputs = torch.tensor([[3, 4, 5], [3, 6, 7]], device=model.device)
    try:
        with InFp32():
            one, other = model.eval()(input_ids=inputs, use_cache=False).logits[:, 0]
    except Exception:  # Its kernels may need a GPU.
        return True
    return not (one - other).norm() > 1e-3 * one.norm()


def _has_separate_head(model: Any) -> bool:
    inputs = torch.tensor([[3, 4, 5]], device=model.device)
    try:
        expected = model(input_ids=inputs, use_cache=False).logits
        hidden = model.get_decoder()(input_ids=inputs, use_cache=False).last_hidden_state
        return torch.equal(_logits(model, hidden), expected)
    except Exception:  # Its parts may be laid out in any way, and its kernels may need a GPU.
        return False


def _models_own_loss(model: Any, batch: Batch) -> Tensor | dict[str, Tensor]:
    output = model(
        input_ids=batch["inputs"],
        attention_mask=batch["is_real"].long(),  # Padding must not count as load on an expert.
        labels=batch["inputs"],  # It only asks for the loss: `shift_labels` takes its place.
        shift_labels=batch["targets"].contiguous(),
        use_cache=False,
    )
    loss = torch.where(count_items(batch) > 0, output.loss, 0)  # A mean over no tokens is NaN.
    if model.training:
        return loss
    plain = F.cross_entropy(output.logits.flatten(0, 1).float(), batch["targets"].flatten())
    return {"loss": loss, "cross_entropy": plain}


def compute_metrics(means: dict[str, float], outputs: Any) -> dict[str, float]:
    return {"perplexity": math.exp(min(means.get("cross_entropy", means["loss"]), 700))}
