"""Fine-tune any causal language model of `transformers`. See docs/language.md."""

import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from trainlib import UserError
from trainlib.readers.extras import import_extra
from trainlib.readers.text.corpus import Corpus, corpus_of, read_corpus
from trainlib.readers.text.dataset import Blocks, tokenize_splits
from trainlib.readers.text.tokenizer import from_pretrained, load_tokenizer

from .generation import answer_prompt, continue_block
from .lora import add_lora, save_adapter, save_merged
from .loss import Batch, pad
from .loss import compute_loss as compute_loss
from .loss import compute_metrics as compute_metrics
from .loss import count_items as count_items

transformers = import_extra("transformers")
transformers.logging.disable_progress_bar()


def build_data(
    path: str | None = None,  # A file of text, JSON, JSON Lines, CSV or TSV. Default: made-up sums.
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
    return {"tokenizer": data["train"].tokenizer, "length": data["train"].length}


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
) -> Any:
    tokenizer = load_tokenizer(info["tokenizer"])
    if name is None:
        if width < 4 or width % 4 or layers < 1:
            raise UserError("model.width must be a multiple of 4, and model.layers at least 1.")
        ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
        config = transformers.GPT2Config(
            vocab_size=len(tokenizer),
            n_positions=info["length"],
            n_embd=width,
            n_layer=layers,
            n_head=4,
            **ends,
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
    elif info["tokenizer"] is None:
        raise UserError(
            f"A pretrained model needs its own tokenizer: set data.tokenizer to {name}."
        )
    else:  # The weights are trained in fp32, whatever they were stored in.
        model = from_pretrained(transformers.AutoModelForCausalLM, name, dtype=torch.float32)
        if hasattr(model, "peft_config"):
            raise UserError(
                f"{name} is an adapter. Name a whole model, such as one that was exported with "
                "model.lora_merge. To go on from a run's adapter, use --init_from with its weights."
            )
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        raise UserError(f"The tokenizer {info['tokenizer']} has more tokens than {name} knows.")
    if info["length"] > (most := getattr(model.config, "max_position_embeddings", math.inf)):
        raise UserError(f"{name} reads at most {most} tokens. Lower data.length.")
    if gradient_checkpointing:  # The reentrant kind does not work with DDP's unused parameters.
        # transformers 5 has renamed the method, and warns of the old name.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    if lora_rank:
        model = add_lora(model, lora_rank, lora_alpha, lora_dropout, lora_targets)
        model.is_exported_merged = lora_merge or name is None  # No one could load the tiny base.
    # The balance of a mixture of experts is taken over the tokens of one pass, and is meant so.
    model.loss_per_micro_batch = getattr(model.config.get_text_config(), "output_router_logits", 0)
    return model.train()  # `from_pretrained` leaves the model's dropout off.


def build_collate(split: str) -> Callable[[list[list[int]]], Batch]:
    return pad


def analyze(model: Any, data: dict[str, Any], folder: Path, info: dict[str, Any]) -> None:
    """Continue the beginnings of a few validation blocks, or answer a few held-out prompts."""
    tokenizer, val, texts = load_tokenizer(info["tokenizer"]), data["val"], []
    for index in sorted({len(val) * third // 3 for third in range(3)}):
        if isinstance(sample := val[index], list):
            texts.append(continue_block(model, tokenizer, sample, info["length"]))
        else:
            texts.append(answer_prompt(model, tokenizer, sample, info["length"]))
    (folder / "samples.txt").write_text("\n----\n".join(texts), encoding="utf-8")


def export(model: Any, folder: Path, info: dict[str, Any]) -> None:
    if isinstance(model, transformers.PreTrainedModel):
        model.save_pretrained(folder)
    elif model.is_exported_merged:
        save_merged(model, folder)
    else:
        save_adapter(model, folder)
    load_tokenizer(info["tokenizer"]).save_pretrained(folder)
