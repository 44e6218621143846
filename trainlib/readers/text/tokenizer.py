"""Tokenizers and models by name, with short messages for what cannot be loaded."""

from os.path import expanduser
from typing import Any

from trainlib.errors import UserError
from trainlib.readers.extras import import_extra

_BYTES_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def load_tokenizer(name: str | None) -> Any:
    """With no name, one that has a token for each byte and needs no files."""
    transformers = import_extra("transformers")
    if name:
        return from_pretrained(transformers.AutoTokenizer, name)
    return transformers.ByT5Tokenizer(extra_ids=0, chat_template=_BYTES_TEMPLATE)


def from_pretrained(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(expanduser(name), **options)  # noqa: PTH111
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"transformers cannot load '{name}': {cause}") from None


def encode(tokenizer: Any, text: str | list[str]) -> Any:
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def start_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer itself puts before each input: its BOS token, or often nothing."""
    plain = encode(tokenizer, "a")
    whole: list[int] = tokenizer("a").input_ids
    return whole[: whole.index(plain[0])] if plain else []
