"""The images recipe's data: the time to make a batch, and memory as the photos multiply.

    python benchmarks/images.py [--photos FOLDER] [--count 400]

FOLDER holds class folders. By default, photos of noise are made.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))


def time_a_batch() -> None:
    from recipes.images.data import build_data

    torch.set_num_threads(1)
    images = build_data({}, "train", shift=2, flip=True)["train"]
    ways = {
        "as one batch": lambda: images.__getitems__(list(range(128))),
        "one by one": lambda: [images.__getitems__([index]) for index in range(128)],
    }
    for way, make in ways.items():
        times = [1000 * seconds for seconds in timeit.repeat(make, number=1, repeat=50)]
        print(f"128 small images, shifted and flipped {way}: {statistics.median(times):.2f} ms")


def peak_memory(photos: Path) -> float:
    """The largest sum of proportional set sizes over a run of one epoch, with 2 workers, in MB."""
    settings = (
        "--data.size 224 --data.crop 0.5 --model.width 2 --train.epochs 1 --train.num_workers 2"
    )
    command = [
        sys.executable,
        str(ROOT / "train.py"),
        *settings.split(),
        "--train.batch_size",
        "16",
    ]
    command += ["--data.path", str(photos), "--output_dir", f"{photos}-run"]
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.2)
    if process.returncode:
        sys.exit("The run failed.")
    return peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--count", type=int, default=400)
    arguments = parser.parse_args()
    time_a_batch()
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        if arguments.photos:
            shutil.copytree(arguments.photos, source, copy_function=shutil.copyfile)
        for name in () if arguments.photos else ("a", "b"):
            (source / name).mkdir(parents=True)
            noise = np.random.default_rng(0).integers(0, 256, (768, 1024, 3), dtype=np.uint8)
            Image.fromarray(noise).save(source / name / "noise.jpg")
        for count in (arguments.count, 10 * arguments.count):
            folder = Path(scratch, str(count))
            for number, file in zip(range(count), cycle(source.glob("*/*.*"))):
                (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
                os.link(file, folder / file.parent.name / f"{number}{file.suffix}")
            print(
                f"{count} photos at 224 pixels: peak memory {peak_memory(folder):.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
