"""Let the model write, to see what it has learnt."""

from typing import Any

import torch

from trainlib.readers.text.dataset import PADDING, Sample


def stop_at(model: Any, end_tokens: list[int]) -> list[int]:
    """Have the model and its export stop writing at these tokens too. Returns the new ones."""
    known = model.generation_config.eos_token_id
    known = [known] if isinstance(known, int) else list(known or [])
    if new := [token for token in end_tokens if token not in known]:
        model.generation_config.eos_token_id = known + new
    return new


def continue_block(model: Any, tokenizer: Any, block: list[int], length: int) -> str:
    prompt = block[:-1][: -(-min(length, 64) // 4)]
    most = max(1, min(64, length - len(prompt)))
    options = {"do_sample": True, "temperature": 0.8, "top_k": 50}
    written = _generate(model, tokenizer, prompt, max_new_tokens=most, **options)
    return f"[{tokenizer.decode(prompt)}]{tokenizer.decode(written)}\n"


def answer_prompt(model: Any, tokenizer: Any, sample: Sample, length: int) -> str:
    """The model's likeliest answer in place of the conversation's last, and that one."""
    tokens, labels = sample["tokens"], sample["labels"]
    begin = len(labels) - labels[::-1].index(PADDING)
    most = min(128, length + 1 - begin)
    written = _generate(model, tokenizer, tokens[:begin], max_new_tokens=most, do_sample=False)
    parts = {"Prompt": tokens[:begin], "Answer": written, "Held-out answer": tokens[begin:]}
    return "".join(f"[{title}]\n{tokenizer.decode(part)}\n" for title, part in parts.items())


def _generate(model: Any, tokenizer: Any, prompt: list[int], **options: Any) -> list[int]:
    inputs = torch.tensor([prompt], device=model.device)
    tokens = model.generate(
        input_ids=inputs,
        attention_mask=torch.ones_like(inputs),
        pad_token_id=tokenizer.eos_token_id,
        **options,
    )
    return list(tokens[0, len(prompt) :].tolist())
