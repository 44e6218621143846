"""Fine-tune any causal language model of `transformers`."""

import logging
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainlib import UserError
from trainlib.readers.text.corpus import Corpus, corpus_of, read_corpus
from trainlib.readers.text.dataset import Blocks, tokenize_splits
from trainlib.readers.text.tokenizer import load_tokenizer

from .batches import Batch, pad
from .batches import count_items as count_items
from .generation import answer_prompts, continue_blocks, stop_at
from .lora import add_lora, save_adapter, save_merged
from .loss import compute_loss as compute_loss
from .loss import compute_metrics as compute_metrics
from .loss import find_shortcuts, is_causal
from .models import (
    choose_dtype,
    enable_checkpointing,
    load_pretrained,
    pinned_revision,
    refuse_changed_tokenizer,
    take_dtype_of_loaded_weights,
    tiny_gpt2,
)
from .new_tokens import embed_new_tokens
from .quantisation import nf4_options, prepare_quantised

log = logging.getLogger("trainlib")


def build_data(
    path: str | None = None,  # A file, or a dataset on the Hub. Default: made-up sums.
    val_path: str | None = None,  # Default: the end of `path` is held out.
    holdout: float = 0.05,  # As a share of the lines or rows.
    tokenizer: str | None = None,  # Usually the model's name. Default: bytes.
    column: str = "text",  # The key or column of each row's text, or of its messages.
    length: int = 128,  # The most tokens that the model sees at once.
    pack: bool = True,  # Fill blocks with running text. Conversations are never packed.
) -> dict[str, Blocks]:
    if length < 2 or not 0 < holdout < 1:
        raise UserError("data.length must be at least 2, and data.holdout between 0 and 1.")
    corpus = read_corpus(path, column) if path else made_up_sums(as_chat=column == "messages")
    train, val = (corpus, read_corpus(val_path, column)) if val_path else corpus.hold_out(holdout)
    return tokenize_splits({"train": train, "val": val}, tokenizer, length, pack)


def made_up_sums(*, as_chat: bool) -> Corpus:
    terms = [divmod(number, 70) for number in random.sample(range(70 * 70), 70 * 70)]
    chats = [{"prompt": f"{a} plus {b}?", "completion": f"{a + b}"} for a, b in terms[:1000]]
    text = "".join(f"{a} plus {b} is {a + b}.\n" for a, b in terms)
    return corpus_of(chats if as_chat else text, "the made-up sums")


def describe(data: dict[str, Any]) -> dict[str, Any]:
    return {
        "tokenizer": data["train"].tokenizer,
        "length": data["train"].length,
        "_largest_token": max(getattr(split, "largest_token", 0) for split in data.values()),
        "_end_tokens": getattr(data["train"], "end_tokens", []),
    }


def build_model(
    info: dict[str, Any],
    name: str | None = None,  # On the Hub, or a folder. Default: a tiny, untrained GPT-2.
    width: int = 64,  # For the tiny model.
    layers: int = 2,  # Likewise.
    gradient_checkpointing: bool = False,
    lora_rank: int | None = None,  # Train adapters of this rank. Default: train all the weights.
    lora_alpha: float | None = None,  # Adapters are scaled by alpha / rank. Default: 2 * rank.
    lora_dropout: float = 0.0,
    lora_targets: list[str] | str | None = None,  # Default: all linear layers but the output's.
    lora_merge: bool = False,  # Export a whole model, and not the adapter alone.
    dtype: str | None = None,  # Of LoRA's frozen base: fp32, bf16, fp16 or nf4. Default: as stored.
) -> Any:
    base_dtype = choose_dtype(dtype, is_frozen=bool(lora_rank))
    if name is None:
        if dtype == "nf4":
            raise UserError("model.dtype nf4 quantises a pretrained model, so it needs model.name.")
        model = tiny_gpt2(load_tokenizer(info["tokenizer"]), info["length"], width, layers)
        model.to(base_dtype)
        new_tokens = []
    elif info["tokenizer"] is None:
        raise UserError(
            f"A pretrained model needs its own tokenizer: set data.tokenizer to {name}."
        )
    else:
        options = nf4_options() if dtype == "nf4" else {}
        model = load_pretrained(name, base_dtype, revision=pinned_revision(name, info), **options)
        prepare_quantised(model, name, is_frozen=bool(lora_rank))
        if not is_causal(model):
            raise UserError(
                f"{name} is not a causal model: it sees the tokens that it is to predict. "
                "To tune an encoder, start from trainlib's example of text classification."
            )
        new_tokens = embed_new_tokens(model, name, info["tokenizer"], info.get("_largest_token", 0))
    if info["length"] > (most := getattr(model.config, "max_position_embeddings", math.inf)):
        raise UserError(f"{name} reads at most {most} tokens. Lower data.length.")
    new_ends = stop_at(model, info.get("_end_tokens", []))
    model.longest_sample = info["length"]
    find_shortcuts(model)
    if lora_rank:
        model = add_lora(model, lora_rank, lora_alpha, lora_dropout, lora_targets, new_tokens)
        model.active_peft_config.revision = info.get("_revisions", {}).get(name)
        # No one could load the tiny base. And an adapter is loaded with its base's end tokens,
        # and with its base's number of embeddings.
        model.is_exported_merged = lora_merge or name is None or bool(new_ends or new_tokens)
        if getattr(model, "hf_quantizer", None):  # GPTQ, AWQ and the like.
            if lora_merge:
                raise UserError(f"{name} is quantised in a way that model.lora_merge cannot undo.")
            model.is_exported_merged = False
        if name and model.is_exported_merged and not lora_merge:
            lack = "lacks the added tokens" if new_tokens else "does not stop at the end of a turn"
            log.info(f"{name} {lack}, so the export will be merged.")
        if dtype is None:
            model.register_load_state_dict_pre_hook(take_dtype_of_loaded_weights)
    if gradient_checkpointing:
        enable_checkpointing(model)
    # The balance of a mixture of experts is taken over the tokens of one pass, and is meant so.
    model.loss_per_micro_batch = getattr(model.config.get_text_config(), "output_router_logits", 0)
    return model.train()  # `from_pretrained` leaves the model's dropout off.


def build_collate(split: str, info: dict[str, Any] | None = None) -> Callable[..., Batch]:
    refuse_changed_tokenizer(info or {})  # Only now is it known which run this launch continues.
    return pad


def analyze(model: Any, data: dict[str, Any], folder: Path, info: dict[str, Any]) -> None:
    """Continue the beginnings of a few validation blocks, or answer a few held-out prompts."""
    tokenizer, val = load_tokenizer(info["tokenizer"]), data["val"]
    samples = [val[index] for index in sorted({len(val) * third // 3 for third in range(3)})]
    write = continue_blocks if isinstance(samples[0], list) else answer_prompts
    texts = write(model, tokenizer, samples, info["length"])
    (folder / "samples.txt").write_text("\n----\n".join(texts), encoding="utf-8")


def export(model: Any, folder: Path, info: dict[str, Any]) -> None:
    if not hasattr(model, "peft_config"):
        model.save_pretrained(folder)
    elif model.is_exported_merged:
        save_merged(model, folder)
        if model.name_or_path:  # The tiny base has no name for an adapter to refer to.
            save_adapter(model, folder / "adapter")
    else:
        save_adapter(model, folder)
    load_tokenizer(info["tokenizer"]).save_pretrained(folder)
