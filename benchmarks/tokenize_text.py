"""Time the language recipe's tokenizing beside a batched `datasets.map`, on one thread.

    python -m benchmarks.tokenize_text [--rounds 3] [--megabytes 50]

Each trial starts with an empty cache, and counts its process's CPU time from the file to the
tokens. `datasets.map` finds no answers and fills no blocks. The tokenizer is downloaded.
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.speed import trials
from benchmarks.speed.trials import in_turns, median, peer, ratio

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the a card bank my is when, where how can I get new money sent today. why not it?"
EXCHANGES = 1600  # In each file of chats.


def some_text(words: int) -> str:
    return " ".join(random.choices(WORDS.split(), k=words))


def write_chats(file: Path, exchanges: int) -> Path:
    turns = [("user", 25), ("assistant", 70)] * exchanges
    with file.open("w") as stream:
        for _ in range(EXCHANGES // exchanges):
            messages = [{"role": role, "content": some_text(words)} for role, words in turns]
            print(json.dumps({"messages": messages}), file=stream)
    return file


def write_lines(file: Path, megabytes: float) -> Path:
    with file.open("w") as stream:
        size = 0
        while size < megabytes * 1e6:
            size += stream.write(some_text(random.randint(1, 30)) + "\n")
    return file


def with_trainlib(file: Path) -> None:
    peer("recipes.language").build_data(str(file), tokenizer=MODEL, length=8192)


def with_datasets(file: Path) -> None:
    tokenizer = peer("transformers").AutoTokenizer.from_pretrained(MODEL)

    def tokenize(rows: dict[str, Any]) -> dict[str, Any]:
        if "text" in rows:
            return {"ids": tokenizer(rows["text"]).input_ids}
        return {"ids": tokenizer.apply_chat_template(rows["messages"], return_dict=False)}

    dataset = peer("datasets").Dataset
    read = dataset.from_text if file.suffix == ".txt" else dataset.from_json
    read(str(file)).map(tokenize, batched=True)


def timed(work: Callable[[Path], None], file: Path) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    peer("datasets").config.HF_DATASETS_CACHE = Path("cache").absolute()
    peer("recipes.language").load_tokenizer(MODEL)  # The imports and the download are not timed.
    began = time.process_time()
    work(file)
    trials.report(cpu=time.process_time() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--megabytes", type=float, default=50, help="of plain text; 0 for none")
    arguments = parser.parse_args()
    random.seed(0)
    trials.forks.set_forkserver_preload(["recipes.language"])

    print("| Data | CPU seconds, trainlib / datasets.map | Ratio |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        files = {}
        for exchanges in (1, 16, 64):
            title = f"{EXCHANGES // exchanges:,} chats, exchanges in each: {exchanges}"
            files[title] = write_chats(Path(folder, f"{exchanges}.jsonl"), exchanges)
        if arguments.megabytes:
            title = f"{arguments.megabytes:g} MB of plain text"
            files[title] = write_lines(Path(folder, "lines.txt"), arguments.megabytes)
        for title, file in files.items():
            contenders = {
                "trainlib": trials.entry(timed, with_trainlib, file),
                "datasets": trials.entry(timed, with_datasets, file),
            }
            ours, theirs = in_turns(contenders, arguments.rounds).values()
            seconds = f"{median(ours, 'cpu'):.2f} / {median(theirs, 'cpu'):.2f}"
            print(f"| {title} | {seconds} | {ratio(ours, theirs, 'cpu')} |", flush=True)


if __name__ == "__main__":
    main()
