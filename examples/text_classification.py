"""Text classification from a CSV. It needs transformers. See docs/language.md.

accelerate launch train.py --recipe examples/text_classification.py --train.group_by_length
"""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn, tensor
from torch.nn.utils.rnn import pad_sequence

import trainlib as tl
from trainlib.readers.tables import read_table

Sample = tuple[list[int], int]
NO_LABEL = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "?"}


class Texts(list[Sample]):
    """Each text's token ids and class."""

    sample_lengths: list[int]
    content_hash: str
    info: dict[str, Any]


def read_rows(path: str, text: str, label: str) -> list[tuple[str, str]]:
    rows = []
    for line, row in read_table(Path(path), [text, label], at_least=2, has_texts=True):
        words, name = row[text], (row[label] or "").strip()
        if not words or name in NO_LABEL or "\n" in name:
            raise tl.UserError(f"{path}, line {line} needs a text and a class: {row!r:.200}")
        rows.append((words, name))
    if not rows:
        raise tl.UserError(
            f"{path} has no rows below the columns '{text}' and '{label}'. "
            "Set data.text and data.label."
        )
    return rows


def build_data(
    path: str = str(Path(__file__).with_name("requests.csv")),
    val_path: str | None = None,  # Default: a tenth of the rows is held out.
    text: str = "text",
    label: str = "category",
    pretrained: str | None = None,  # An encoder's name. Default: a tiny, new one that reads bytes.
    length: int = 128,  # Longer texts are cut to this many tokens.
    info: dict[str, Any] | None = None,  # In mode eval, what was stored with the weights.
) -> dict[str, Texts]:
    rows = read_rows(path, text, label)
    classes = info["classes"] if info else tl.natural_sorted({name for _, name in rows})
    if not info and len({name.casefold().rstrip(".") for name in classes}) < len(classes):
        raise tl.UserError(f"{path} spells a class in two ways. Choose one: {classes}")
    if val_path:
        splits = {"train": rows, "val": read_rows(val_path, text, label)}
    else:
        random.shuffle(rows)
        held = {words for words, _ in rows[: len(rows) // 10 + 1]}  # Their copies go with them.
        splits = {
            "train": [row for row in rows if row[0] not in held],
            "val": [row for row in rows if row[0] in held],
        }
    if unknown := {name for _, name in rows + splits["val"]} - set(classes):
        raise tl.UserError(f"Training has no class '{min(unknown)}'. Leave out its rows.")

    tokenizer: Any = transformers.ByT5Tokenizer(extra_ids=0)
    if pretrained:
        tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    data = {}
    for split, own in splits.items():
        ids = tokenizer([words for words, _ in own], truncation=True, max_length=length).input_ids
        data[split] = texts = Texts(zip(ids, (classes.index(name) for _, name in own), strict=True))
        texts.sample_lengths = [len(tokens) for tokens in ids]
        texts.content_hash = tl.hash_files(val_path if val_path and split == "val" else path)
        texts.info = {"classes": classes, "pretrained": pretrained, "length": length}
    return data


def describe(data: dict[str, Texts]) -> dict[str, Any]:
    return data["train"].info


def build_collate(split: str) -> Callable[[list[Sample]], dict[str, Tensor]]:
    return pad


def pad(samples: list[Sample]) -> dict[str, Tensor]:
    ids = pad_sequence([tensor(tokens) for tokens, _ in samples], True, padding_value=-1)
    return {"ids": ids.clamp(min=0), "mask": ids >= 0, "label": tensor([y for _, y in samples])}


def build_model(info: dict[str, Any]) -> nn.ModuleDict:
    if info["pretrained"]:
        encoder = transformers.AutoModel.from_pretrained(info["pretrained"]).float().train()
    else:
        sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 259}
        sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.BertConfig(max_position_embeddings=info["length"], **sizes)
        encoder = transformers.AutoModel.from_config(config)  # type: ignore[no-untyped-call]
    encoder.pooler = None  # The mean over the tokens takes its place.
    head = nn.Linear(encoder.config.hidden_size, len(info["classes"]))
    return nn.ModuleDict({"encoder": encoder, "head": head})


def compute_loss(model: nn.ModuleDict, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    states = model["encoder"](batch["ids"], attention_mask=batch["mask"]).last_hidden_state
    is_real = batch["mask"][..., None]  # (B, T, 1)
    logits = model["head"]((states * is_real).sum(1) / is_real.sum(1))
    return {
        "loss": nn.functional.cross_entropy(logits, batch["label"]),
        "accuracy": (logits.argmax(1) == batch["label"]).float().mean(),
    }
