"""Time LoRA tuning on chats beside TRL's `SFTTrainer`, on the same tokens in the same order.

    pip install -e ".[bench]"
    python -m benchmarks.chat [--rounds 3] [--device cuda] [--model NAME] [--only job|steps]

The model is downloaded. It prints the tables of docs/performance.md: `job` is the work before and
after the steps.
"""

import argparse
import json
import os
import random
import resource
import runpy
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


def has_bf16() -> bool:
    return trials.device() == "cuda" or not is_slow(torch.zeros(1, dtype=torch.bfloat16))


def rows() -> dict[str, tuple[str, dict[str, Any]]]:
    """The options of trainlib and those of TRL. TRL gets bf16 only where that is the faster."""
    in_fp32 = {"bf16": False, "gradient_checkpointing": False}
    dtype = {"model_init_kwargs": {"dtype": torch.bfloat16}} if has_bf16() else {}
    fastest = in_fp32 | {"padding_free": True} | dtype
    return {
        "In fp32, without checkpointing": ("--model.dtype fp32", in_fp32),
        "Each at its defaults": ("", {"bf16": has_bf16()}),
        "Each at its fastest": ("" if has_bf16() else "--model.dtype fp32", fastest),
        "Each at its fastest, in 4 bits": ("--model.dtype nf4", fastest | {"nf4": True}),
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


def write_conversations(file: Path, count: int, exchanges: int, words: tuple[int, int]) -> Path:
    """Write chats whose questions and answers have these numbers of words."""
    draw = random.Random(0)
    with file.open("w") as stream:
        for _ in range(count):
            messages = []
            for role, length in [("user", words[0]), ("assistant", words[1])] * exchanges:
                text = " ".join(draw.choices(TEXT.split(), k=length))
                messages.append({"role": role, "content": text})
            stream.write(json.dumps({"messages": messages}) + "\n")
    return file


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


def run_trainlib(model: str, file: Path, options: str) -> None:
    arguments = ["--config", str(ROOT / "configs/chat.yaml"), "--output_dir", "run"]
    arguments += ["--model.name", model, "--data.path", str(file), "--data.val_path", str(file)]
    arguments += ["--train.batch_size", str(BATCH), "--train.shuffle", "false", *options.split()]
    runpy.run_path(str(ROOT / "train.py"))["main"]([*arguments, "--eval.at_start", "false"])


def build_trl(model: str, file: Path, options: dict[str, Any]) -> Any:
    trl, text = peer("trl"), peer("trainlib.readers.text")
    corpus = text.read_corpus(str(file), "messages")
    samples = text.tokenize_splits({"train": corpus}, model, 1024, False)["train"]
    tokens = [{"input_ids": each["tokens"], "labels": each["labels"]} for each in samples]
    data = peer("datasets").Dataset.from_list(tokens)
    settings = {"per_device_train_batch_size": BATCH, "train_sampling_strategy": "sequential"}
    settings |= {"use_cpu": trials.device() == "cpu", "max_length": None, **options}
    quantisation = None
    if settings.pop("nf4", False):
        quantisation = peer("transformers").BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=torch.bfloat16 if has_bf16() else torch.float32,
        )
    return trl.SFTTrainer(
        model,
        trl.SFTConfig("run", learning_rate=1e-3, **settings),
        train_dataset=data,
        eval_dataset=data,
        quantization_config=quantisation,
        peft_config=peer("peft").LoraConfig(
            task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"
        ),
    )


def steps_of_trainlib(model: str, file: Path, options: str) -> None:
    time_the_updates()
    run_trainlib(model, file, options)


def steps_of_trl(model: str, file: Path, options: dict[str, Any]) -> None:
    trainer = build_trl(model, file, options)
    time_the_updates()
    trainer.train()


@contextmanager
def timing_the_end() -> Iterator[None]:
    """End the trial with the time from the last update on, and the size of the run's folder."""
    times = []
    register_optimizer_step_post_hook(lambda *_: times.append((time.time(), time.process_time())))
    yield
    wall, cpu = time.time() - times[-1][0], time.process_time() - times[-1][1]
    stats = [file.stat() for file in Path("run").rglob("*") if file.is_file()]
    sizes = {stat.st_ino: stat.st_size for stat in stats}  # Hard links count once.
    trials.report(wall=wall, cpu=cpu, megabytes=sum(sizes.values()) / 1e6)


def end_of_trainlib(model: str, file: Path) -> None:
    with timing_the_end():
        run_trainlib(model, file, "--train.max_steps 1")


def end_of_trl(model: str, file: Path) -> None:
    options = {"max_steps": 1, "bf16": False, "model_init_kwargs": {"dtype": torch.bfloat16}}
    trainer = build_trl(model, file, options)
    with timing_the_end():
        trainer.train()
        trainer.evaluate()
        trainer.save_model()


def tokenise(model: str, file: Path, with_trainlib: bool) -> None:
    """Time reading and tokenising, with an empty cache. `datasets.map` finds no answers."""
    os.environ |= {"HF_DATASETS_CACHE": str(Path.cwd()), "TOKENIZERS_PARALLELISM": "false"}
    datasets, text = peer("datasets"), peer("trainlib.readers.text")
    text.load_tokenizer(model)  # For its imports.
    began = time.process_time()
    if with_trainlib:
        text.tokenize_splits({"train": text.read_corpus(str(file), "messages")}, model, 8192, False)
    else:
        template = text.load_tokenizer(model).apply_chat_template
        datasets.Dataset.from_json(str(file)).map(
            lambda rows: {"ids": template(rows["messages"], return_dict=False)}, batched=True
        )
    trials.report(cpu=time.process_time() - began)


def show_job(model: str, folder: Path, rounds: int) -> None:
    short = write_conversations(folder / "short.jsonl", 8, 1, (8, 2))
    long = write_conversations(folder / "long.jsonl", 100, 16, (25, 70))
    contenders = {
        "trainlib": trials.entry(end_of_trainlib, model, short),
        "TRL": trials.entry(end_of_trl, model, short),
        "reader": trials.entry(tokenise, model, long, True),
        "datasets.map": trials.entry(tokenise, model, long, False),
    }
    results = in_turns(contenders, rounds)
    print("| On one thread | trainlib / the other | Ratio |\n|---|---|---|")
    for title, ours, theirs, key in [
        ("The run's folder, MB", "trainlib", "TRL", "megabytes"),
        ("From the last step to the end, seconds", "trainlib", "TRL", "wall"),
        ("The same, in CPU time", "trainlib", "TRL", "cpu"),
        ("Tokenising chats of 16 exchanges, CPU seconds", "reader", "datasets.map", "cpu"),
    ]:
        pair = results[ours], results[theirs]
        medians = " / ".join(f"{median(each, key):.1f}" for each in pair)
        print(f"| {title}, beside {theirs} | {medians} | {ratio(*pair, key)} |")
    print(flush=True)


def show_steps(model: str, folder: Path, rounds: int) -> None:
    table = rows()
    write_chats(file := folder / "chats.jsonl")
    entry = partial(trials.entry, threads=torch.get_num_threads())
    contenders: dict[str, Callable[[], Figures]] = {}
    for ours, theirs in table.values():
        contenders[ours] = entry(steps_of_trainlib, model, file, ours)
        contenders[str(theirs)] = entry(steps_of_trl, model, file, theirs)
    results = in_turns(contenders, rounds)

    print("| Settings | Seconds a step | Ratio | Peak memory, GB | Ratio |\n|---|---|---|---|---|")
    for title, (ours, theirs) in table.items():
        pair = results[ours], results[str(theirs)]
        seconds = " / ".join(f"{median(each):.2f}" for each in pair)
        memory = " / ".join(f"{median(each, 'memory') / 1e9:.1f}" for each in pair)
        print(f"| {title} | {seconds} | {ratio(*pair)} | {memory} | {ratio(*pair, 'memory')} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--only", choices=["job", "steps"])
    arguments = parser.parse_args()
    trials.choose_device(arguments.device)
    model = arguments.model
    if Path(model).is_dir():  # Each trial runs in a folder of its own.
        model = str(Path(model).resolve())
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "steps":
            show_job(model, Path(folder), arguments.rounds)
        if arguments.only != "job":
            show_steps(model, Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
