"""`--mode predict` on many small rows, against a loop that writes the same file."""

import json
import time
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from .trials import Rows, entry, in_turns, median, ratio, report, train_py

ROWS, BATCH = 200_000, 128


def build_data() -> dict[str, TensorDataset]:
    x = torch.randn(ROWS, 8, generator=torch.Generator().manual_seed(0))
    rows = TensorDataset(x, x.argmax(1), torch.arange(ROWS))
    return {"train": rows, "test": rows}


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def predict(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    confidence, guess = model(batch[0]).softmax(1).max(1)
    return {"id": batch[2], "class": guess, "confidence": confidence}


@torch.no_grad()
def predict_by_hand(file: Path) -> None:
    model = build_model().eval()
    model.load_state_dict(load_file("run/model.safetensors"))
    tensors = build_data()["test"].tensors
    with file.open("w") as stream:
        for batch in zip(*(tensor.split(BATCH) for tensor in tensors), strict=True):
            columns = predict(model, list(batch))
            for row in zip(*(column.tolist() for column in columns.values()), strict=True):
                stream.write(json.dumps(dict(zip(columns, row, strict=True))) + "\n")


def write_rows(way: str) -> None:
    recipe = {each.__name__: each for each in (build_data, build_model, compute_loss, predict)}
    train_py(f"--train.batch_size {BATCH} --train.max_steps 2", **recipe)
    file = Path("run/predictions-test.jsonl")
    began = time.process_time()
    if way == "by hand":
        predict_by_hand(file)
    else:
        options = f"--mode predict --eval.split test --eval.weights last --eval.batch_size {BATCH}"
        train_py(options, **recipe)
    report(cpu=time.process_time() - began, checksum=zlib.crc32(file.read_bytes()))


def predictions(rounds: int, _: Path) -> Rows:
    results = in_turns({way: entry(write_rows, way) for way in ("trainlib", "by hand")}, rounds)
    ours, plain = results.values()
    assert ours[0]["checksum"] == plain[0]["checksum"], "The two files differ."
    seconds = f"{median(ours, 'cpu'):.2f} / {median(plain, 'cpu'):.2f} s"
    yield f"`--mode predict` on {ROWS:,} rows / a plain loop", ratio(ours, plain, "cpu"), seconds
