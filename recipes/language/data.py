"""`build_data`: from lines of text or JSON to blocks of tokens."""

import json
import logging
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from trainlib import UserError, open_text

from .pretrained import load_tokenizer

log = logging.getLogger("trainlib")

_JSON_LINES = (".jsonl", ".ndjson", ".json")


@dataclass
class Blocks:
    """Each sample is up to `length` + 1 token ids: the inputs, and shifted by one, the targets."""

    rows: datasets.Dataset
    tokenizer: str | None
    length: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> list[int]:
        return list(self.rows[index]["tokens"])


def build_data(
    path: str | None = None,  # A text or JSON Lines file. Default: made-up sums.
    val_path: str | None = None,  # Default: the end of `path` is held out.
    holdout: float = 0.05,  # As a share of the lines.
    tokenizer: str | None = None,  # Usually the model's name. Default: bytes.
    column: str = "text",  # The key of the text in JSON Lines.
    length: int = 128,  # The most tokens that the model sees at once.
    pack: bool = True,  # Fill blocks with running text. If false, each line is padded on its own.
) -> dict[str, Blocks]:
    if length < 2 or not 0 < holdout < 1:
        raise UserError("data.length must be at least 2, and data.holdout between 0 and 1.")
    lines = read_lines(path) if path else made_up_lines()
    if val_path:
        parts = {"train": (lines, path, 0), "val": (read_lines(val_path), val_path, 0)}
    else:
        cut = len(lines) - max(1, round(holdout * len(lines)))
        if cut < 1:
            raise UserError(f"{path} has too few lines to hold some out. Set data.val_path.")
        train, val = lines.select(range(cut)), lines.select(range(cut, len(lines)))
        parts = {"train": (train, path, 0), "val": (val, path, cut)}

    data, encoder = {}, load_tokenizer(tokenizer)
    datasets.disable_progress_bars()
    for split, (part, file, first) in parts.items():
        options = {"file": file or "", "first": first + 1, "column": column}
        options |= {"tokenizer": encoder, "length": length, "pack": pack}
        rows = part.map(
            to_blocks, batched=True, with_indices=True, remove_columns="text", fn_kwargs=options
        )
        data[split] = Blocks(rows, tokenizer, length)
    counts = ", ".join(f"{len(blocks):,} {split}" for split, blocks in data.items())
    log.info(f"{'blocks':<11}{counts}; up to {length} tokens each")
    return data


def made_up_lines() -> datasets.Dataset:
    terms = [divmod(number, 70) for number in random.sample(range(70 * 70), 70 * 70)]
    return datasets.Dataset.from_dict({"text": [f"{a} plus {b} is {a + b}.\n" for a, b in terms]})


def read_lines(path: str) -> datasets.Dataset:
    """Cached by `datasets` and mapped from the disk, so the file need not fit in memory."""
    if not (file := Path(path).expanduser().resolve()).is_file() or not file.stat().st_size:
        raise UserError(f"{file} is not a file with text in it.")
    datasets.disable_progress_bars()
    edition = file.stat().st_mtime_ns, file.stat().st_size
    try:
        return datasets.Dataset.from_generator(
            _each_line, gen_kwargs={"file": file, "edition": edition}
        )
    except datasets.exceptions.DatasetGenerationError as error:
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        raise


def _each_line(file: Path, edition: object) -> Any:
    """`edition` only keeps an edited file from being found in the cache."""
    with open_text(file) as stream:
        if "\0" in stream.read(1024):
            raise UserError(f"{file} is not text or JSON Lines. If it is compressed, unpack it.")
        stream.seek(0)
        yield from ({"text": line} for line in stream)


def to_blocks(
    batch: dict[str, list[str]],
    indices: list[int],
    *,
    file: str,
    first: int,
    column: str,
    tokenizer: Any,
    length: int,
    pack: bool,
) -> dict[str, list[list[int]]]:
    """A document ends with the end-of-text token. Packed plain text is one long document."""
    lines = [(first + i, line) for i, line in zip(indices, batch["text"], strict=True)]
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if file.lower().endswith(_JSON_LINES):
        texts = [_field(line, column, f"{file}, line {n}") for n, line in lines if line.strip()]
    elif pack:
        texts, end = ["".join(batch["text"])], []
    else:
        texts = [line.rstrip("\n") for _, line in lines if line.strip()]
    encoded = (
        tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
    )
    start = [tokenizer.bos_token_id] if end and tokenizer.bos_token_id not in (None, *end) else []
    streams = [start + tokens + end for tokens in encoded]
    streams = [[token for stream in streams for token in stream]] if pack else streams
    # Blocks overlap by one token, so that every token but a stream's first is a target once.
    blocks = [s[i : i + length + 1] for s in streams for i in range(0, len(s) - 1, length)]
    return {"tokens": blocks}


def _field(line: str, column: str, where: str) -> str:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise UserError(f"{where} is not a whole JSON object: {error}.") from None
    if not isinstance(row, dict) or not isinstance(text := row.get(column), str):
        keys = f" Its keys are: {', '.join(row)}." if isinstance(row, dict) else ""
        raise UserError(f"{where} has no text under '{column}': see data.column.{keys}")
    return text
