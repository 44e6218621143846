"""The model to start from: a pretrained one, or a tiny untrained GPT-2."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from trainlib import UserError
from trainlib.readers.extras import import_extra
from trainlib.readers.text.tokenizer import from_pretrained

transformers = import_extra("transformers")
transformers.logging.disable_progress_bar()
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def tiny_gpt2(tokenizer: Any, length: int, width: int, layers: int) -> Any:
    if width < 4 or width % 4 or layers < 1:
        raise UserError("model.width must be a multiple of 4, and model.layers at least 1.")
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=length,
        n_embd=width,
        n_layer=layers,
        n_head=4,
        bos_token_id=tokenizer.eos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def load_pretrained(name: str, dtype: torch.dtype | None, **options: Any) -> Any:
    """With no `dtype`, the weights keep the size that they are stored in."""
    kind = transformers.AutoModelForCausalLM
    try:
        model = from_pretrained(kind, name, dtype=dtype or "auto", **options)
    except ImportError as error:  # Each kind of quantised model needs a package of its own.
        raise UserError(f"transformers cannot load '{name}': {error}") from None
    if hasattr(model, "peft_config"):
        raise UserError(
            f"{name} is an adapter. Name a whole model, such as one that was exported with "
            "model.lora_merge. To go on from a run's adapter, use --init_from with its weights."
        )
    if dtype is None and model.dtype == torch.float16:  # Unscaled, its gradients would underflow.
        return load_pretrained(name, torch.bfloat16, **options)
    return model


def pinned_revision(name: str, info: dict[str, Any]) -> str | None:
    """Return the commit of a model on the Hub: the one in `info`, or else the newest.

    The run stores `info`, so it loads the same commit at each resume and with its weights.
    """
    revisions: dict[str, str] = info.get("_revisions", {})
    if name not in revisions and not Path(name).expanduser().exists():
        with suppress(OSError, ValueError):  # `load_pretrained` says what is wrong.
            config = transformers.utils.cached_file(name, "config.json")
            revisions = info["_revisions"] = {name: Path(config).parent.name}  # snapshots/COMMIT/
    return revisions.get(name)


def refuse_changed_tokenizer(info: Mapping[str, Any]) -> None:
    """Raise if the data were read with a newer tokenizer than that of the run's revision."""
    name = info.get("tokenizer")
    revision = info.get("_revisions", {}).get(name)
    if revision is None or pinned_revision(str(name), {}) == revision:
        return
    then, now = (
        from_pretrained(transformers.AutoTokenizer, str(name), revision=each)
        for each in (revision, None)
    )
    if (then.chat_template, then.get_vocab()) != (now.chat_template, now.get_vocab()):
        config = transformers.utils.cached_file(name, "config.json", revision=revision)
        raise UserError(
            f"The tokenizer of {name} has changed on the Hub since this run began. To use the "
            f"earlier one, add --resume latest --data.tokenizer {Path(config).parent}"
        )


def enable_checkpointing(model: Any) -> None:
    """Have the backward pass compute each layer's activations again."""
    # transformers 5 has renamed the method, and warns of the old name.
    enable = getattr(model, "activation_checkpointing_enable", None)
    # The reentrant kind does not work with DDP's unused parameters.
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    # Without the next two steps, torch.compile leaves all the layers uncompiled. Only the
    # reentrant kind needs this hook, which makes the embeddings' outputs require gradients.
    with suppress(AttributeError):  # Older versions have not added it.
        model.disable_input_require_grads()
    # Attention layers set a context variable and reset it, which a second pass need not repeat.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


def choose_dtype(setting: str | None, *, is_frozen: bool) -> torch.dtype | None:
    """None leaves it to the stored weights."""
    if setting is None:
        return None if is_frozen else torch.float32
    names = _DTYPES | {str(dtype).removeprefix("torch."): dtype for dtype in _DTYPES.values()}
    names["nf4"] = torch.bfloat16  # For the activations, and the weights that are not quantised.
    if setting not in names:
        raise UserError(f"model.dtype must be one of {', '.join(names)}, not '{setting}'.")
    if not is_frozen and names[setting] != torch.float32:
        raise UserError(
            "model.dtype is that of a frozen base, so it needs model.lora_rank. Weights that train "
            "stay in fp32. To compute in half precision, set train.precision to bf16."
        )
    return names[setting]


def take_dtype_of_loaded_weights(
    model: Any, state: Mapping[str, Any], prefix: str, *_: Any
) -> None:
    """A hook for `load_state_dict`, so that a run goes on in the type that it began in."""
    for name, weight in model.named_parameters():
        if not weight.requires_grad and type(weight.data) is torch.Tensor:  # Not a shard of FSDP's.
            weight.data = weight.data.to(state.get(prefix + name, weight).dtype)
