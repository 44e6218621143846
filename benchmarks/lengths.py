"""Train on Banking77 with random batches and with batches by length, in turns.

    python benchmarks/lengths.py FOLDER [--seeds 3]

FOLDER has Banking77's train.csv and test.csv. The model is downloaded.
"""

import argparse
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import trainlib as tl

ROOT = Path(__file__).parent.parent
RECIPE = ROOT / "examples/text_classification.py"
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SETTINGS = (
    f"--data.pretrained {MODEL} --train.batch_size 32 --train.epochs 2 --optimizer.lr 2e-4 "
    "--scheduler.type linear --scheduler.warmup 10% --eval.every null --checkpoint.every null "
    "--log.every 1 --log.level warning"
)


def padding(folder: Path, grouped: bool) -> float:
    """The tokens of an epoch's padded batches, over the real ones."""
    recipe = runpy.run_path(str(RECIPE))
    files = str(folder / "train.csv"), str(folder / "test.csv")
    texts = recipe["build_data"](*files, pretrained=MODEL)["train"]
    loader = tl.build_loader(
        texts,
        tl.build_accelerator(),
        batch_size=32,
        collate_fn=recipe["pad"],
        lengths=texts.sample_lengths if grouped else None,
    )
    padded = sum(batch.micro_batches[0].data["ids"].numel() for batch in loader)
    return float(padded / sum(texts.sample_lengths))


def train(folder: Path, grouped: bool, seed: int) -> tuple[float, float]:
    """The seconds of an epoch, and the accuracy on the test set."""
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, str(ROOT / "train.py"), "--recipe", str(RECIPE)]
        command += ["--data.path", str(folder / "train.csv")]
        command += ["--data.val_path", str(folder / "test.csv"), *SETTINGS.split()]
        command += ["--train.group_by_length", str(grouped), "--seed", str(seed)]
        subprocess.run([*command, "--output_dir", run], check=True, capture_output=True)
        rows = tl.read_history(run)
    seconds = sum(row.get("time/step", 0) + row.get("time/data", 0) for row in rows)
    return seconds / 2, rows[-1]["val/accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for grouped in (False, True):
        print(f"grouped {grouped}: {padding(arguments.folder, grouped):.3f} times the real tokens")
    for seed in range(arguments.seeds):
        for grouped in (False, True):
            seconds, accuracy = train(arguments.folder, grouped, seed)
            line = f"seed {seed}, grouped {grouped}: {seconds:.0f} s an epoch, {accuracy:.4f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
