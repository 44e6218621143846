"""Tune configs/chat.yaml to name the intents of Banking77, on a bf16 base and on a 4-bit one.

    python -m benchmarks.intents FOLDER [--dtypes bf16 nf4] [options of train.py]

FOLDER has Banking77's train.csv and test.csv. The model is downloaded.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import trainlib as tl
from benchmarks.speed.trials import ROOT, peer

SYSTEM = "Name the intent."
Chat = list[dict[str, str]]


def read_chats(file: Path, count: int) -> list[Chat]:
    """Return `count` shuffled questions of every eighth intent, each with its answer."""
    with file.open(newline="", encoding="utf-8") as stream:
        rows = list(csv.DictReader(stream))
    intents = sorted({row["category"] for row in rows})[::8]
    rows = [row for row in rows if row["category"] in intents]
    random.Random(0).shuffle(rows)
    chats = []
    for row in rows[:count]:
        turns = {"system": SYSTEM, "user": row["text"], "assistant": row["category"]}
        chats.append([{"role": role, "content": text} for role, text in turns.items()])
    return chats


def write_chats(chats: list[Chat], file: Path) -> Path:
    file.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return file


def accuracy(export: Path, chats: list[Chat]) -> float:
    """Return the share of the questions whose intent the export names, greedily and in fp32."""
    transformers = peer("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = tokenizer.apply_chat_template(
        [chat[:-1] for chat in chats],
        add_generation_prompt=True,
        padding=True,
        return_dict=True,
        return_tensors="pt",
    )
    tokens = model.generate(**prompts, max_new_tokens=24, do_sample=False)
    written = tokens[:, prompts["input_ids"].size(1) :]
    answers = tokenizer.batch_decode(written, skip_special_tokens=True)
    right = [answer == chat[-1]["content"] for answer, chat in zip(answers, chats, strict=True)]
    return sum(right) / len(right)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dtypes", nargs="+", default=["bf16", "nf4"])
    arguments, options = parser.parse_known_args()
    train = read_chats(arguments.folder / "train.csv", 480)
    test = read_chats(arguments.folder / "test.csv", 100)
    print("| Base | Right | Perplexity | Untuned perplexity |\n|---|---|---|---|")
    for dtype in arguments.dtypes:
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder, "run")
            command = [sys.executable, "train.py", "--config", "configs/chat.yaml"]
            command += ["--data.path", str(write_chats(train, Path(folder, "train.jsonl")))]
            command += ["--data.val_path", str(write_chats(test, Path(folder, "test.jsonl")))]
            command += ["--model.dtype", dtype, "--model.lora_merge", "true"]
            command += ["--eval.every", "null", "--output_dir", str(run), *options]
            subprocess.run(command, check=True, cwd=ROOT, stdout=sys.stderr)
            scored = [row["val/perplexity"] for row in tl.read_history(run) if "val/loss" in row]
            right = accuracy(run / "export", test)
        print(f"| {dtype} | {right:.0%} | {scored[-1]:.2f} | {scored[0]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
