"""Run a batch as one row of tokens: with no padding, and with shared beginnings only once.

All layers but attention treat each token by itself, so they get that row. For attention, the
samples are laid out side by side again. So it needs no mask, and no sample can see another.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainlib.internals.llm import attention_of, set_attention
from trainlib.llm.linear import is_slow
from trainlib.readers.extras import import_extra

transformers = import_extra("transformers")
_ATTENTION = "trainlib_sdpa"
_sdpa = transformers.AttentionInterface()["sdpa"]


def pack(samples: Sequence[list[int]]) -> dict[str, Tensor]:
    """The indices that lead from the padded batch to the row, and back.

    `places` (tokens, 2) has the sample and the position of each token of the row. `slots`
    (samples, length) says where each token of the batch is in the row.
    """
    slot_after: dict[tuple[int, int], int] = {}  # By the slot before it, and the token.
    places, slots = list[tuple[int, int]](), []
    for number, tokens in enumerate(samples):
        slot, own = -1, []
        for position, token in enumerate(tokens):
            slot = slot_after.setdefault((slot, token), len(places))
            if slot == len(places):
                places.append((number, position))
            own.append(slot)
        slots.append(torch.tensor(own))
    return {"places": torch.tensor(places), "slots": pad_sequence(slots, batch_first=True)}


def packed_inputs(inputs: Tensor, places: Tensor, slots: Tensor) -> dict[str, Tensor]:
    """The model's keyword arguments for the row."""
    sample, position = places.T
    return {
        "input_ids": inputs[sample, position][None],
        "position_ids": position[None],
        # transformers hands a mask of four dimensions to the attention as it is, and builds none.
        "attention_mask": slots[None, None],
        "places": sample * slots.size(1) + position,
    }


def _attend(
    layer: Any, *arguments: Any, places: Tensor | None = None, **options: Any
) -> tuple[Tensor, Any]:
    if places is None:  # An ordinary batch, as in `generate`.
        return _sdpa(layer, *arguments, **options)  # type: ignore[no-any-return]
    *packed, mask = arguments
    slots, dtype = mask[0, 0], packed[0].dtype

    def attend(slots: Tensor) -> Tensor:
        """From (1, heads, tokens, width) to (samples * length, heads, width)."""
        by_token = (states[0].transpose(0, 1).index_select(0, slots.flatten()) for states in packed)
        inputs = [states.unflatten(0, slots.shape).transpose(1, 2) for states in by_token]
        inputs = [states.float() if is_slow(states) else states for states in inputs]
        output: Tensor = _sdpa(layer, *inputs, None, **options)[0]
        return output.flatten(0, 1).to(dtype)

    # A CPU gains nothing from one large call, so each sample goes without its padding. That needs
    # a sample as wide as the batch, which one that is padded for torch.compile may lack.
    if slots.is_cpu and not torch.compiler.is_compiling() and any(slots[:, -1].tolist()):
        lengths = (1 + slots[:, 1:].count_nonzero(1)).tolist()
        outputs = [attend(own[None, :length]) for own, length in zip(slots, lengths, strict=True)]
        output = pad_sequence(outputs, batch_first=True).flatten(0, 1)
    else:
        output = attend(slots)
    return output.index_select(0, places)[None], None


transformers.AttentionInterface.register(_ATTENTION, _attend)
transformers.AttentionMaskInterface.register(
    _ATTENTION, transformers.AttentionMaskInterface()["sdpa"]
)


def allow_packing(model: Any) -> None:
    """Set `model.packs_up_to`, the longest samples that the model can take as one row."""
    config, model.packs_up_to = model.config.get_text_config(), 0
    # Chunked attention comes with a scale that follows the place in the row.
    if attention_of(config) != "sdpa" or getattr(config, "attention_chunk_size", None):
        return
    set_attention(config, _ATTENTION)
    # Older models know neither other kinds of attention nor further keywords.
    with suppress(Exception):
        if _gives_the_same_packed(model):
            model.packs_up_to = getattr(config, "sliding_window", None) or math.inf
            return
    set_attention(config, "sdpa")


@torch.no_grad()
def _gives_the_same_packed(model: Any) -> bool:
    """It does not if it ignores `position_ids`, or has a convolution or a recurrence.

    The middle sample holds a NaN, so that even the faintest leak shows in the last one.
    """
    samples, poisoned = [[3, 4, 5], [6, 7, 8], [3, 9, 4]], 8
    inputs = torch.tensor(samples, device=model.device)
    packing = {name: index.to(model.device) for name, index in pack(samples).items()}

    def poison(_: Any, arguments: tuple[Tensor], embedded: Tensor) -> Tensor:
        return embedded.masked_fill(arguments[0][..., None] == poisoned, torch.nan)

    expected = model(input_ids=inputs, use_cache=False).logits[::2]
    with model.get_input_embeddings().register_forward_hook(poison):
        row = model(**packed_inputs(inputs, **packing), use_cache=False).logits[0]
    return bool((row[packing["slots"][::2]] - expected).norm() <= 1e-3 * expected.norm())
