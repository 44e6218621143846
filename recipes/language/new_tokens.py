"""Embeddings for the tokens that were added to a tokenizer after its model was trained."""

from contextlib import suppress
from typing import Any

import torch

from trainlib import UserError
from trainlib.readers.text.tokenizer import load_tokenizer


@torch.no_grad()
def embed_new_tokens(model: Any, name: str, tokenizer_name: str, largest_token: int) -> list[int]:
    """Give the added tokens rows of their own, if the data has any of them. Returns their ids."""
    known = rows = model.get_input_embeddings().num_embeddings
    if largest_token and tokenizer_name != name:  # Some models have spare rows, never trained.
        with suppress(Exception):  # The model may come without a tokenizer that loads.
            own = load_tokenizer(name)
            if len(own) > len(own.added_tokens_decoder):  # Or else it was made up, with no words.
                known = min(rows, len(own))
    if largest_token < known:
        return []
    tokenizer = load_tokenizer(tokenizer_name)
    new = sorted(token for token in tokenizer.added_tokens_decoder if token >= known)
    if largest_token not in new:
        if largest_token < rows:
            return []
        raise UserError(
            f"The data has the token {tokenizer.decode(largest_token)!r}, number {largest_token} "
            f"of {tokenizer_name}, for which {name} has no embedding. Set data.tokenizer to the "
            "model's own tokenizer, or to a copy that `add_tokens` has extended."
        )
    if new[-1] >= rows:
        model.resize_token_embeddings(new[-1] + 1, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        # Rows that all began at the mean would take many steps to tell apart. In fp64, so that
        # each machine builds the same base.
        old = layer.weight[: known : max(1, known // 4096)].double()
        noise = torch.randn(len(new), old.size(1), dtype=old.dtype, device=old.device)
        layer.weight[new] = (old.mean(0) + old.std(0) * noise).to(layer.weight.dtype)
    return new
