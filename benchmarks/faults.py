"""Stop runs at random moments, damage their files, run the same command again, and compare.

    python benchmarks/faults.py [--faults 300] [--seed 0]

A fault is SIGKILL, SIGTERM or SIGHUP, to one training process or to all processes at once. A third
wait for a save to begin. After a third, one of the files beside the checkpoints is removed,
emptied, cut short or partly zeroed. Then each finished run has one of its results damaged.
Every run must end as the unbroken run does, and SIGTERM and SIGHUP must save.
"""

import argparse
import random
import signal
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


def tensors(folder: Path) -> list[bytes]:
    """The bytes of the weights and of the last checkpoint's tensors."""
    last = tl.find_checkpoint(folder)
    assert last is not None
    files = [folder / "model.safetensors", folder / "best.safetensors"]
    files += [last / f"{name}.safetensors" for name in ("model", "ema", "optimizer")]
    return [file.read_bytes() for file in files]


def figures(folder: Path) -> list[dict[str, Any]]:
    return [{k: v for k, v in row.items() if "time/" not in k} for row in tl.read_history(folder)]


def is_saving(folder: Path) -> bool:
    return any((folder / "checkpoints").glob(".*.partial"))


def output_of(folder: Path) -> str:
    return folder.with_suffix(".log").read_text()


def launch_and_stop(folder: Path, processes: int, within: float, dice: random.Random) -> str | None:
    """The kind of the fault, or None if the run ended first."""
    saved_step = max((int(p.name[5:]) for p in folder.glob("checkpoints/step-*")), default=0)
    process = launch(folder, processes)
    while "device " not in output_of(folder) and process.poll() is None:
        time.sleep(0.005)
    time.sleep(dice.uniform(0.05, within))
    if dice.random() < 1 / 3:
        while not is_saving(folder) and process.poll() is None:
            time.sleep(0.001)
        time.sleep(dice.uniform(0, 0.02))
    number = dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
    with suppress(psutil.NoSuchProcess, IndexError):
        family = [process, *process.children(recursive=True)]
        trainers = process.children() if processes > 1 else [process]
        for victim in family if dice.random() < 0.5 else [dice.choice(trainers)]:
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(number)
    process.wait()

    output = output_of(folder)
    if "device " not in output or (saved_step and f"Resuming at step {saved_step}," not in output):
        sys.exit(f"The run did not go on from step {saved_step}:\n{output}")
    if "finished at step" in output:
        return None
    if number != signal.SIGKILL and f"Stopped by {number.name}" not in output:
        sys.exit(f"{number.name} did not save:\n{output}")
    return number.name + " inside a save" * is_saving(folder)


def damage(file: Path, dice: random.Random) -> None:
    content = file.read_bytes()
    start = dice.randrange(len(content) + 1)
    end = min(start + 4096, len(content))
    zeroed = content[:start] + bytes(end - start) + content[end:]
    if (left := dice.choice([None, b"", content[:start], zeroed])) is None:
        file.unlink()
    else:
        file.write_bytes(left)


def suffer(folder: Path, whole: Path, processes: int, dice: random.Random) -> Counter[str]:
    """Take one run to its end through faults. Returns their kinds, with "changed" if it has."""
    times = [(whole / name).stat().st_mtime for name in ("config.yaml", "summary.json")]
    faults, lost_rows = Counter[str](), []
    while kind := launch_and_stop(folder, processes, (times[1] - times[0]) / 8, dice):
        faults[kind] += 1
        if dice.random() < 1 / 3:
            rows = figures(folder)
            files = [*folder.glob("*.*"), *folder.glob("tensorboard/*")]
            damage(dice.choice(sorted(files)), dice)
            faults["damage"] += 1
            left = figures(folder)
            lost_rows += [row for row in rows if row not in left]

    damage(folder / dice.choice(["model.safetensors", "best.safetensors", "summary.json"]), dice)
    faults["damage"] += 1
    status, ours = launch(folder, processes).wait(), figures(folder)
    # A row that the damage has destroyed may stay away. No other row may, and none comes twice.
    expected = [row for row in figures(whole) if row in ours or row not in lost_rows]
    if status or tensors(folder) != tensors(whole) or ours != expected:
        faults["changed"] += 1
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # The runs would inherit that from nohup.
        signal.signal(signal.SIGHUP, lambda *_: None)
    dice, all_changed = random.Random(arguments.seed), 0
    with tempfile.TemporaryDirectory() as scratch:
        for processes, share in ((1, 0.85), (2, 0.15)):
            whole = Path(scratch, f"whole-{processes}")
            launch(whole, processes).wait()
            faults, runs, changed = Counter[str](), 0, 0
            while faults.total() < share * arguments.faults:
                faults += suffer(Path(scratch, f"run-{processes}-{runs}"), whole, processes, dice)
                runs, changed = runs + 1, changed + faults.pop("changed", 0)
            all_changed += changed
            print(f"{processes} process(es): {faults.total()} faults {dict(faults)}", end="; ")
            print(f"{runs - changed} of {runs} runs identical to the unbroken one", flush=True)
    sys.exit(1 if all_changed else 0)


if __name__ == "__main__":
    main()
