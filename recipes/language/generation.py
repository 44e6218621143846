"""Let the model write, to see what it has learnt."""

from typing import Any

import torch

from trainlib.readers.text.chat_template import Template
from trainlib.readers.text.dataset import PADDING, Sample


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
    end_of_turn = tokenizer.convert_tokens_to_ids(Template(tokenizer).end_of_turn)
    written = _generate(
        model,
        tokenizer,
        tokens[:begin],
        max_new_tokens=min(128, length + 1 - begin),
        do_sample=False,
        eos_token_id=list({end_of_turn, tokenizer.eos_token_id} - {None}),
    )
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
