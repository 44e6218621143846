"""Reading data beside the hand-written way, as CPU time on one thread."""

import csv
import gc
import io
import json
import os
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import TensorDataset, random_split

import trainlib as tl

from .trials import Rows, entry, in_turns, median, peer, ratio, report

BATCH = 128
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Its tokenizer is downloaded.
WORDS = "the a card bank my is when, where how can I get new money sent today. why not it?"
EXCHANGES = 1600  # In a file of chats.


def cpu_seconds(work: Callable[[], Any]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def compare(ours: Callable[[], Any], theirs: Callable[[], Any], repeats: int) -> None:
    """Time the two in turns, and end the trial with their medians."""
    gc.freeze()  # As a launch does, so that neither pays for a look at all of torch's objects.
    pairs = [(cpu_seconds(ours), cpu_seconds(theirs)) for _ in range(repeats)]
    our_seconds, their_seconds = map(statistics.median, zip(*pairs, strict=True))
    report(ours=our_seconds, theirs=their_seconds)


def row(title: str, rounds: int, work: Callable[..., None], *arguments: Any) -> Rows:
    """Yield the row of a work that ends with `compare`."""
    results = in_turns({title: entry(work, *arguments)}, rounds)[title]
    ours, theirs = ([{"cpu": each[side]} for each in results] for side in ("ours", "theirs"))
    figures = f"{1e3 * median(ours, 'cpu'):,.1f} / {1e3 * median(theirs, 'cpu'):,.1f} ms"
    yield title, ratio(ours, theirs, "cpu"), figures


def compare_epochs(
    dataset: Any, by_hand: Callable[[], Iterable[Any]], repeats: int, shuffle: bool = True
) -> None:
    loader = tl.build_loader(dataset, tl.build_accelerator(), batch_size=BATCH, shuffle=shuffle)
    compare(lambda: deque(loader, 0), lambda: deque(by_hand(), 0), repeats)


def subset_epoch() -> None:
    x, y = torch.randn(50_000, 32), torch.randn(50_000, 1)
    train, _ = random_split(TensorDataset(x, y), [0.9, 0.1])
    rows = torch.tensor(train.indices)

    def by_hand() -> Iterator[tuple[Tensor, Tensor]]:
        for part in rows[torch.randperm(len(rows))].split(BATCH):
            yield x[part], y[part]

    compare_epochs(train, by_hand, 15)


def tensor_epoch() -> None:
    x = torch.randn(50_000, 32)
    compare_epochs(x, lambda: (x[part] for part in torch.randperm(len(x)).split(BATCH)), 15)


def arrow_epoch(shuffle: bool) -> None:
    size = 10_000
    columns = {"x": torch.randn(size, 32).numpy(), "y": np.arange(size)}
    dataset = peer("datasets").Dataset.from_dict(columns)
    tensors = dataset.with_format("torch")

    def by_hand() -> Iterator[Any]:
        if shuffle:
            return (tensors[part.tolist()] for part in torch.randperm(size).split(BATCH))
        return (tensors[start : start + BATCH] for start in range(0, size, BATCH))

    compare_epochs(dataset, by_hand, 5, shuffle)


def loaders(rounds: int, _: Path) -> Rows:
    yield from row("An epoch of `random_split(TensorDataset)` / `x[rows]`", rounds, subset_epoch)
    yield from row("An epoch of a tensor / `x[rows]`", rounds, tensor_epoch)
    title = "An epoch of a `datasets.Dataset` / slicing its columns"
    yield from row(f"{title}, both shuffled", rounds, arrow_epoch, True)
    yield from row(f"{title}, both in order", rounds, arrow_epoch, False)


def write_photos(root: Path, count: int) -> None:
    jpegs = []
    for small in np.random.default_rng(0).integers(0, 256, (200, 12, 16, 3), np.uint8):
        Image.fromarray(small).resize((160, 120)).save(file := io.BytesIO(), "JPEG")
        jpegs.append(file.getvalue())
    for number in range(count):
        folder = root / f"c{number % 10}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(jpegs[number % 200] + b"%d" % number)
    time.sleep(2.5)  # The checksums of newer files are not kept.


def later_launch(root: Path) -> None:
    os.environ["XDG_CACHE_HOME"] = str(root.with_name("cache"))
    image_folder = peer("torchvision.datasets").ImageFolder

    def launch() -> None:
        peer("recipes.images").build_data({}, "train", str(root), size=224)

    launch()  # In the first round, this decodes the images.
    compare(launch, lambda: image_folder(root), 5)


def write_label_file(table: Path, count: int) -> None:
    """Write the table and its files. They are empty, since neither side opens them."""
    (table.parent / "images").mkdir(parents=True)
    with table.open("w") as stream:
        print("file,label", file=stream)
        for number in range(count):
            (table.parent / f"images/{number}.jpg").touch()
            print(f"images/{number}.jpg,c{number % 10}", file=stream)


def read_label_file(table: Path) -> None:
    reader = peer("trainlib.readers.images.label_files")
    labels = reader.Labels(column=None, needed=True)

    def by_hand() -> list[tuple[str, str]]:
        folder = str(table.parent)
        with table.open() as stream:
            rows = [(f"{folder}/{each['file']}", each["label"]) for each in csv.DictReader(stream)]
        return [(path, label) for path, label in rows if os.path.isfile(path)]  # noqa: PTH113

    compare(lambda: reader.read_label_files({"all": table}, labels), by_hand, 1)


def image_files(rounds: int, scratch: Path) -> Rows:
    write_label_file(table := scratch / "listed" / "labels.csv", 100_000)
    write_photos(photos := scratch / "photos", 20_000)
    title = "A second launch on 20,000 image files / `ImageFolder`"
    yield from row(title, rounds, later_launch, photos)
    title = "A label file of 100,000 rows / `csv` and a look for each file"
    yield from row(title, rounds, read_label_file, table)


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
    """Tokenize with a batched `map`, which finds no answers and fills no blocks."""
    tokenizer = peer("transformers").AutoTokenizer.from_pretrained(MODEL)

    def tokenize(rows: dict[str, Any]) -> dict[str, Any]:
        if "text" in rows:
            return {"ids": tokenizer(rows["text"]).input_ids}
        return {"ids": tokenizer.apply_chat_template(rows["messages"], return_dict=False)}

    dataset = peer("datasets").Dataset
    read = dataset.from_text if file.suffix == ".txt" else dataset.from_json
    read(str(file)).map(tokenize, batched=True)


def from_an_empty_cache(work: Callable[[Path], None], file: Path) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    peer("datasets").config.HF_DATASETS_CACHE = Path("cache").absolute()
    peer("recipes.language").load_tokenizer(MODEL)  # The imports and the download are not timed.
    gc.freeze()
    report(cpu=cpu_seconds(lambda: work(file)))


def tokenizing(rounds: int, scratch: Path) -> Rows:
    random.seed(0)
    files = {
        "50 MB of plain text": write_lines(scratch / "lines.txt", 50),
        "100 chats of 16 exchanges": write_chats(scratch / "chats.jsonl", 16),
    }
    for title, file in files.items():
        works = {"trainlib": with_trainlib, "datasets": with_datasets}
        contenders = {name: entry(from_an_empty_cache, work, file) for name, work in works.items()}
        ours, theirs = in_turns(contenders, rounds).values()
        seconds = f"{median(ours, 'cpu'):.2f} / {median(theirs, 'cpu'):.2f} s"
        yield f"Tokenizing {title} / a batched `datasets.map`", ratio(ours, theirs, "cpu"), seconds
