"""Kill runs with SIGKILL at random moments, run the same command again, and compare the results.

    python benchmarks/faults.py [--kills 100] [--seed 0]

A quarter of the kills are on 2 processes. A third wait for a save to begin. Each hits one of the
training processes, or all processes at once. Every run must end as the unbroken run does.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import trainlib as tl

HERE = Path(__file__).parent
SETTINGS = (
    "--train.epochs 12 --train.batch_size 32 --train.num_workers 2 --train.threads 1 "
    "--train.ema_decay 0.9 --scheduler.type cosine --eval.every 20 --checkpoint.every 7 "
    "--checkpoint.keep 2 --log.every 5"
)


def launch(folder: Path, processes: int) -> psutil.Popen:
    command = [sys.executable]
    if processes > 1:
        command += ["-m", "torch.distributed.run", f"--nproc_per_node={processes}"]
    command += [str(HERE.parent / "train.py"), "--recipe", str(HERE / "fault_recipe.py")]
    command += [*SETTINGS.split(), "--output_dir", str(folder)]
    with folder.with_suffix(".log").open("w") as log:
        return psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)


def outcome(folder: Path) -> list[Any]:
    """The bytes of the weights and of the last checkpoint's tensors, and all figures but times."""
    last = tl.find_checkpoint(folder)
    assert last is not None
    files = [folder / "model.safetensors", folder / "best.safetensors"]
    files += [last / f"{name}.safetensors" for name in ("model", "ema", "optimizer")]
    rows = [{k: v for k, v in r.items() if "time/" not in k} for r in tl.read_history(folder)]
    return [*(file.read_bytes() for file in files), rows]


def is_saving(folder: Path) -> bool:
    return any((folder / "checkpoints").glob(".*.partial"))


def launch_and_kill(folder: Path, processes: int, within: float, dice: random.Random) -> str | None:
    """Where the kill fell, or None if the run ended first."""
    process = launch(folder, processes)
    while "device " not in folder.with_suffix(".log").read_text() and process.poll() is None:
        time.sleep(0.005)
    time.sleep(dice.uniform(0, within))
    if dice.random() < 1 / 3:
        while not is_saving(folder) and process.poll() is None:
            time.sleep(0.001)
        time.sleep(dice.uniform(0, 0.02))
    with suppress(psutil.NoSuchProcess, IndexError):
        family = [process, *process.children(recursive=True)]
        trainers = process.children() if processes > 1 else [process]
        for victim in family if dice.random() < 0.5 else [dice.choice(trainers)]:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
    process.wait()
    output = folder.with_suffix(".log").read_text()
    if "finished at step" in output:
        return None
    if "device " not in output:
        sys.exit(f"The run did not start again:\n{output}")
    return "inside a save or a clean-up" if is_saving(folder) else "elsewhere"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    dice, changed = random.Random(arguments.seed), 0
    with tempfile.TemporaryDirectory() as scratch:
        for processes, share in ((1, 0.75), (2, 0.25)):
            whole = Path(scratch, f"whole-{processes}")
            launch(whole, processes).wait()
            times = [(whole / name).stat().st_mtime for name in ("config.yaml", "summary.json")]
            kills, runs, same = Counter[str](), 0, 0
            while kills.total() < share * arguments.kills:
                folder = Path(scratch, f"run-{processes}-{runs}")
                while where := launch_and_kill(folder, processes, (times[1] - times[0]) / 6, dice):
                    kills[where] += 1
                runs, same = runs + 1, same + (outcome(folder) == outcome(whole))
            changed += runs - same
            print(f"{processes} process(es): {kills.total()} kills {dict(kills)}", end="; ")
            print(f"{same} of {runs} runs identical to the unbroken one", flush=True)
    sys.exit(1 if changed else 0)


if __name__ == "__main__":
    main()
