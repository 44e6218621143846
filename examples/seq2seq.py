"""Teach T5 to rewrite dates, and score what it generates. It needs transformers.

accelerate launch train.py --recipe examples/seq2seq.py --train.batch_size 16 --train.epochs 1 \
    --eval.metric exact --eval.goal max --eval.every 25%
python train.py --mode eval --output_dir runs/seq2seq --predict.num_beams 4
"""

import random
from datetime import date, timedelta
from functools import cache
from typing import Any

from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

T5 = "google-t5/t5-small"  # For another, set both data.tokenizer and model.name.
PADDING = -100  # The collator pads the labels with it, and the model's loss leaves it out.
Batch = dict[str, Tensor]

load_tokenizer = cache(AutoTokenizer.from_pretrained)


def build_data(tokenizer: str = T5, size: int = 1000) -> dict[str, list[Any]]:
    """Make pairs such as "March 05, 1999" and "1999-03-05"."""
    encode = load_tokenizer(tokenizer)
    days = [date(1950, 1, 1) + timedelta(days) for days in random.sample(range(30000), size)]
    samples = [dict(encode(f"{day:%B %d, %Y}", text_target=day.isoformat())) for day in days]
    return {"train": samples[size // 10 :], "val": samples[: size // 10]}


def build_collate(split: str, tokenizer: str = T5) -> DataCollatorForSeq2Seq:
    return DataCollatorForSeq2Seq(load_tokenizer(tokenizer))


def build_model(name: str = T5) -> Any:
    return AutoModelForSeq2SeqLM.from_pretrained(name).train()  # It comes with its dropout off.


def compute_loss(model: Any, batch: Batch) -> Any:
    return model(**batch).loss


def count_items(batch: Batch) -> Tensor:
    return (batch["labels"] != PADDING).sum()  # The loss is a mean over these tokens.


def predict(
    model: Any, batch: Batch, num_beams: int = 1, max_new_tokens: int = 16
) -> dict[str, list[str]]:
    tokenizer = load_tokenizer(model.name_or_path)
    written = model.generate(
        batch["input_ids"],
        attention_mask=batch["attention_mask"],
        num_beams=num_beams,
        max_new_tokens=max_new_tokens,
    )
    labels = batch["labels"].masked_fill(batch["labels"] == PADDING, tokenizer.pad_token_id)
    return {
        "text": tokenizer.batch_decode(written, skip_special_tokens=True),
        "target": tokenizer.batch_decode(labels, skip_special_tokens=True),
    }


def compute_metrics(means: dict[str, float], outputs: dict[str, list[str]]) -> dict[str, float]:
    pairs = list(zip(outputs["text"], outputs["target"], strict=True))
    return {"exact": sum(text == target for text, target in pairs) / len(pairs)}
