"""Time LoRA tuning on chats beside TRL's `SFTTrainer`, on the same tokens in the same order.

    pip install -e ".[bench]"
    python -m benchmarks.chat [--rounds 3] [--device cuda]

The model is downloaded. It prints the table of docs/performance.md.
"""

import argparse
import json
import random
import resource
import runpy
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.speed import trials
from benchmarks.speed.trials import ROOT, Figures, in_turns, median, peer, ratio
from trainlib.llm.linear import is_slow

MODEL, BATCH, RANK, WARMUP, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 16, 1, 4
TEXT = "the a card bank my is when where how can I get new money sent today why not it"


def rows(has_bf16: bool) -> dict[str, tuple[str, dict[str, Any]]]:
    """The options of trainlib and those of TRL. TRL gets bf16 only where that is the faster."""
    in_fp32 = {"bf16": False, "gradient_checkpointing": False}
    dtype = {"model_init_kwargs": {"dtype": torch.bfloat16}} if has_bf16 else {}
    fastest = in_fp32 | {"padding_free": True} | dtype
    return {
        "In fp32, without checkpointing": ("--model.dtype fp32", in_fp32),
        "Each at its defaults": ("", {"bf16": has_bf16}),
        "Each at its fastest": ("" if has_bf16 else "--model.dtype fp32", fastest),
        "Each at its leanest": (
            "--model.gradient_checkpointing true",
            fastest | {"gradient_checkpointing": True},
        ),
    }


def write_chats(file: Path) -> None:
    """About 225 tokens each with the template's own, of which a quarter are the answer."""
    draw = random.Random(0)

    def text(words: int) -> str:
        return " ".join(
            draw.choices(TEXT.split(), k=round(words * draw.lognormvariate(-0.125, 0.5)))
        )

    count = BATCH * (WARMUP + STEPS + 1)
    chats = [{"prompt": text(140), "completion": text(55)} for _ in range(count)]
    file.write_text("".join(json.dumps(row) + "\n" for row in chats))


def time_the_updates() -> None:
    """End the trial after its last timed update."""
    times = []

    def note(*_: Any) -> None:
        on_gpu = trials.device() == "cuda"
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter())
        if len(times) == WARMUP + STEPS:
            host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            memory = torch.cuda.max_memory_allocated() if on_gpu else host
            trials.report(wall=(times[-1] - times[WARMUP - 1]) / STEPS, memory=memory)

    register_optimizer_step_post_hook(note)


def with_trainlib(file: Path, options: str) -> None:
    time_the_updates()
    arguments = ["--config", str(ROOT / "configs/chat.yaml"), "--output_dir", "run"]
    arguments += ["--data.path", str(file), "--data.val_path", str(file), *options.split()]
    arguments += ["--train.batch_size", str(BATCH), "--train.shuffle", "false"]
    runpy.run_path(str(ROOT / "train.py"))["main"]([*arguments, "--eval.at_start", "false"])


def with_trl(file: Path, options: dict[str, Any]) -> None:
    trl, text = peer("trl"), peer("trainlib.readers.text")
    corpus = text.read_corpus(str(file), "messages")
    samples = text.tokenize_splits({"train": corpus}, MODEL, 1024, False)["train"]
    tokens = [{"input_ids": each["tokens"], "labels": each["labels"]} for each in samples]
    settings = {"per_device_train_batch_size": BATCH, "train_sampling_strategy": "sequential"}
    settings |= {"use_cpu": trials.device() == "cpu", "max_length": None, **options}
    trainer = trl.SFTTrainer(
        MODEL,
        trl.SFTConfig("run", learning_rate=1e-3, **settings),
        train_dataset=peer("datasets").Dataset.from_list(tokens),
        peft_config=peer("peft").LoraConfig(
            task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"
        ),
    )
    time_the_updates()
    trainer.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    arguments = parser.parse_args()
    trials.choose_device(arguments.device)
    table = rows(arguments.device == "cuda" or not is_slow(torch.zeros(1, dtype=torch.bfloat16)))
    with tempfile.TemporaryDirectory() as folder:
        write_chats(file := Path(folder, "chats.jsonl"))
        entry = partial(trials.entry, threads=torch.get_num_threads())
        contenders: dict[str, Callable[[], Figures]] = {}
        for ours, theirs in table.values():
            contenders[ours] = entry(with_trainlib, file, ours)
            contenders[str(theirs)] = entry(with_trl, file, theirs)
        results = in_turns(contenders, arguments.rounds)

    print("| Settings | Seconds a step | Ratio | Peak memory, GB | Ratio |\n|---|---|---|---|---|")
    for title, (ours, theirs) in table.items():
        pair = results[ours], results[str(theirs)]
        seconds = " / ".join(f"{median(each):.2f}" for each in pair)
        memory = " / ".join(f"{median(each, 'memory') / 1e9:.1f}" for each in pair)
        print(f"| {title} | {seconds} | {ratio(*pair)} | {memory} | {ratio(*pair, 'memory')} |")


if __name__ == "__main__":
    main()
