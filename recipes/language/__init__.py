"""Fine-tune any causal language model of `transformers`. See docs/language.md."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from trainlib import UserError

from .data import build_data as build_data
from .loss import PADDING as PADDING
from .loss import Batch, pad
from .loss import compute_loss as compute_loss
from .loss import compute_metrics as compute_metrics
from .loss import count_items as count_items
from .pretrained import load, load_tokenizer, transformers


def describe(data: dict[str, Any]) -> dict[str, Any]:
    return {"tokenizer": data["train"].tokenizer, "length": data["train"].length}


def build_model(
    info: dict[str, Any],
    name: str | None = None,  # On the Hub, or a folder. Default: a tiny, untrained GPT-2.
    width: int = 64,  # For the tiny model.
    layers: int = 2,  # Likewise.
    gradient_checkpointing: bool = False,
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
        model = load(transformers.AutoModelForCausalLM, name, dtype=torch.float32)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        raise UserError(f"The tokenizer {info['tokenizer']} has more tokens than {name} knows.")
    if info["length"] > (most := getattr(model.config, "max_position_embeddings", math.inf)):
        raise UserError(f"{name} reads at most {most} tokens. Lower data.length.")
    if gradient_checkpointing:  # The reentrant kind does not work with DDP's unused parameters.
        # transformers 5 has renamed the method, and warns of the old name.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    return model.train()


def build_collate(split: str) -> Callable[[list[list[int]]], Batch]:
    return pad


def analyze(model: Any, data: dict[str, Any], folder: Path, info: dict[str, Any]) -> None:
    """Continue the beginnings of a few validation blocks."""
    tokenizer, val, samples = load_tokenizer(info["tokenizer"]), data["val"], []
    for index in sorted({len(val) * third // 3 for third in range(3)}):
        prompt = torch.tensor([val[index][:-1][: -(-min(info["length"], 64) // 4)]])
        tokens = model.generate(
            prompt.to(model.device),
            attention_mask=torch.ones_like(prompt, device=model.device),
            max_new_tokens=max(1, min(64, info["length"] - prompt.shape[1])),
            do_sample=True,
            temperature=0.8,
            top_k=50,
            pad_token_id=tokenizer.eos_token_id,
        )[0].tolist()
        given, written = tokens[: prompt.shape[1]], tokens[prompt.shape[1] :]
        samples.append(f"[{tokenizer.decode(given)}]{tokenizer.decode(written)}\n")
    (folder / "samples.txt").write_text("\n----\n".join(samples), encoding="utf-8")


def export(model: Any, folder: Path, info: dict[str, Any]) -> None:
    model.save_pretrained(folder)
    load_tokenizer(info["tokenizer"]).save_pretrained(folder)
