"""Private parts of torch and `transformers` that only language models need."""

from typing import Any

import torch

# Whether the CPU has instructions for bf16. Many with AVX-512 have none, and oneDNN emulates them.
cpu_has_bf16 = torch.cpu._is_avx512_bf16_supported


def attention_of(config: Any) -> str:
    """The name of the function that a `transformers` model attends with."""
    return str(config._attn_implementation)


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation = name
