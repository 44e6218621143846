"""Let the model write, to see what it has learnt."""

import math
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from trainlib.readers.text.dataset import PADDING, Sample


def stop_at(model: Any, end_tokens: list[int]) -> list[int]:
    """Have the model and its export stop writing at these tokens too. Returns the new ones."""
    known = _end_tokens(model)
    if new := [token for token in end_tokens if token not in known]:
        model.generation_config.eos_token_id = known + new
    return new


def continue_blocks(model: Any, tokenizer: Any, blocks: list[list[int]], length: int) -> list[str]:
    """Return the beginning of each block, with a sampled continuation."""
    prompts = [block[:-1][: math.ceil(min(length, 64) / 4)] for block in blocks]
    most = max(1, min(64, length - max(map(len, prompts))))
    options = {"do_sample": True, "temperature": 0.8, "top_k": 50}
    written = _generate(model, tokenizer, prompts, max_new_tokens=most, **options)
    return [
        f"[{tokenizer.decode(prompt)}]{tokenizer.decode(rest)}\n"
        for prompt, rest in zip(prompts, written, strict=True)
    ]


def answer_prompts(model: Any, tokenizer: Any, samples: list[Sample], length: int) -> list[str]:
    """Return each conversation with the model's likeliest last answer, and with its own."""
    prompts, held_out = [], []
    for sample in samples:
        begin = len(sample["labels"]) - sample["labels"][::-1].index(PADDING)
        prompts.append(sample["tokens"][:begin])
        held_out.append(sample["tokens"][begin:])
    # A model that has not yet learnt to stop would take long, and show nothing more.
    most = min(128, max(32, 2 * max(map(len, held_out))))
    positions = getattr(model.config, "max_position_embeddings", length)
    most = min(most, positions + 1 - max(map(len, prompts)))
    answers = _generate(model, tokenizer, prompts, max_new_tokens=most, do_sample=False)
    texts = []
    for parts in zip(prompts, answers, held_out, strict=True):
        prompt, answer, own = map(tokenizer.decode, parts)
        texts.append(f"[Prompt]\n{prompt}\n[Answer]\n{answer}\n[Held-out answer]\n{own}\n")
    return texts


def _generate(
    model: Any, tokenizer: Any, prompts: list[list[int]], **options: Any
) -> list[list[int]]:
    """Return what the model writes after each prompt, up to its end token. They form one batch."""
    rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    inputs = pad_sequence(rows, batch_first=True, padding_value=PADDING, padding_side="left")
    tokens = model.generate(
        input_ids=inputs.clamp(min=0),
        attention_mask=(inputs != PADDING).long(),
        pad_token_id=tokenizer.eos_token_id,
        **options,
    )
    ends = _end_tokens(model)
    written = tokens[:, inputs.size(1) :].tolist()
    for row in written:
        for position, token in enumerate(row):
            if token in ends:
                del row[position + 1 :]  # The padding, while the others went on.
                break
    return list(written)


def _end_tokens(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [ends] if isinstance(ends, int) else list(ends or [])
