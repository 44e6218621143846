"""Private parts of `transformers` that only language models need."""

from typing import Any


def attention_of(config: Any) -> str:
    """The name of the function that a `transformers` model attends with."""
    return str(config._attn_implementation)


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation = name
