"""Models and tokenizers by name, with short messages for what cannot be loaded."""

from pathlib import Path
from typing import Any

from trainlib import UserError

try:
    import transformers as _transformers
except ModuleNotFoundError:
    raise UserError("This needs the extra 'language'. Run: pip install transformers") from None

transformers: Any = _transformers
transformers.logging.disable_progress_bar()

_BYTES_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def load(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(
            str(Path(name).expanduser()) if name[:1] == "~" else name, **options
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"transformers cannot load '{name}': {cause}") from None


def load_tokenizer(name: str | None) -> Any:
    """With no name, one that has a token for each byte and needs no files."""
    if name:
        return load(transformers.AutoTokenizer, name)
    return transformers.ByT5Tokenizer(extra_ids=0, chat_template=_BYTES_TEMPLATE)
