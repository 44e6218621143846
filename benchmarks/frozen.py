"""The space and the time that checkpoints take when LoRA trains beside a frozen base.

    python benchmarks/frozen.py [--model distilbert/distilgpt2]

It runs 12 steps, and keeps a checkpoint of each. The model is downloaded.
"""

import argparse
import runpy
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import trainlib as tl
from trainlib.checkpoint import writer

ROOT = Path(__file__).parent.parent
SETTINGS = (
    "--model.lora_rank 4 --data.length 16 --data.holdout 0.002 --train.batch_size 2 "
    "--train.max_steps 12 --eval.every 4 --checkpoint.every 1 --checkpoint.keep null "
    "--log.level error"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    name, save, seconds = parser.parse_args().model, tl.Run.save, []

    def timed_save(run: tl.Run) -> None:
        began = time.perf_counter()
        save(run)
        seconds.append(time.perf_counter() - began)

    writer.SMALL = 2**60  # Each save waits for the disk, so that its whole time is seen.
    with tempfile.TemporaryDirectory() as run, patch.object(tl.Run, "save", timed_save):
        arguments = ["--recipe", str(ROOT / "recipes/language"), *SETTINGS.split()]
        arguments += ["--model.name", name, "--data.tokenizer", name, "--output_dir", run]
        runpy.run_path(str(ROOT / "train.py"))["main"](arguments)
        files = [*Path(run).glob("checkpoints/*/*"), *Path(run).glob("*.safetensors")]
        space = sum({file.stat().st_ino: file.stat().st_size for file in files}.values())
        model = Path(run, "model.safetensors").stat().st_size
    print(f"model.safetensors has {model / 1e6:.0f} MB")
    print(f"12 checkpoints and both weight files: {space / 1e6:.0f} MB, {space / model:.2f} times")
    first, later = statistics.mean(seconds[:2]), statistics.median(seconds[2:])
    print(f"the first two saves take {first:.2f} s each, later ones {later:.2f}")


if __name__ == "__main__":
    main()
