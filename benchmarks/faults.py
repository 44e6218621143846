"""Stop runs at random moments, damage their files, run the same command again, and compare.

    python benchmarks/faults.py [--faults 300] [--seed 0]

A fault is SIGKILL, SIGTERM or SIGHUP, to one training process or to all processes at once. A third
wait for a save to begin. After half of them, a file is removed, emptied, cut short, partly zeroed
or, if it holds weights, has a bit flipped. It lies beside the checkpoints or, if the last two are
intact, is one that checkpoints link to. Then each finished run has one of its results damaged.
Every run must end as the unbroken run does, and SIGTERM and SIGHUP must save.

A third of the faults go to fault_loop.py, a custom loop, in place of train.py. There, the damage is
to the newest checkpoint or to the record of its next update.
"""

import argparse
import logging
import multiprocessing
import os
import random
import re
import runpy
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import product
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

import trainlib as tl

HERE = Path(__file__).parent
SETTINGS = (
    "--train.epochs 12 --train.batch_size 32 --train.num_workers 2 --train.threads 1 "
    "--train.ema_decay 0.9 --scheduler.type cosine --eval.every 20 --checkpoint.every 7 "
    "--checkpoint.keep 3 --log.every 5"
)
SHARED = ("_frozen.safetensors", "best.safetensors")
RESULT = "model.safetensors"
SCRIPTS = {"train": 2 / 3, "loop": 1 / 3}  # Their shares of the faults.
PROCESSES = {1: 0.85, 2: 0.15}
RESUMES = Counter[str]()  # What the launches have said of their check.

# Launches are forked from a server that has done the imports, which take longer than a fault.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["trainlib.run.run", "trainlib.loop.epoch", "torch._dynamo"])


def is_loop(folder: Path) -> bool:
    return folder.name.startswith("loop")


def train(folder: Path, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    log = os.open(folder.with_suffix(".log"), os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, it would be ignored.
    multiprocessing.set_start_method("fork", force=True)
    if is_loop(folder):
        sys.path.insert(0, str(HERE.parent))
        sys.argv = [str(HERE / "fault_loop.py"), str(folder)]
    else:
        sys.argv = [str(HERE.parent / "train.py"), "--recipe", str(HERE / "fault_recipe.py")]
        sys.argv += [*SETTINGS.split(), "--output_dir", str(folder)]
    runpy.run_path(sys.argv[0], run_name="__main__")


def launch(folder: Path, processes: int) -> list[BaseProcess]:
    """Start the training processes, with the variables that a launcher would give them."""
    folder.with_suffix(".log").write_text("")
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    group |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    trainers: list[BaseProcess] = []
    for rank in map(str, range(processes)):
        environment = group | {"RANK": rank, "LOCAL_RANK": rank} if processes > 1 else {}
        trainers.append(FORKS.Process(target=train, args=(folder, environment)))
        trainers[-1].start()
    return trainers


def wait(trainers: list[BaseProcess]) -> bool:
    """Returns whether all have ended with status 0."""
    for trainer in trainers:
        trainer.join()
    return not any(trainer.exitcode for trainer in trainers)


def tensors(folder: Path) -> list[bytes]:
    """The bytes of the weights and of the last checkpoint's tensors."""
    last = tl.find_checkpoint(folder)
    assert last is not None
    files = [folder / "model.safetensors", folder / "best.safetensors"]
    files += [last / f"{name}.safetensors" for name in ("model", "_frozen", "ema", "optimizer")]
    return [file.read_bytes() for file in files]


def figures(folder: Path) -> list[dict[str, Any]]:
    return [{k: v for k, v in row.items() if "time/" not in k} for row in tl.read_history(folder)]


def is_saving(folder: Path) -> bool:
    return any((folder / "checkpoints").glob(".*.partial"))


def output_of(folder: Path) -> str:
    return folder.with_suffix(".log").read_text()


def intact_checkpoints(folder: Path) -> list[Path]:
    intact: list[Path] = []
    for checkpoint in sorted(folder.glob("checkpoints/step-*")):
        with suppress(tl.RunError):
            intact += filter(None, [tl.find_checkpoint(checkpoint)])
    return intact


def launch_and_stop(folder: Path, processes: int, within: float, dice: random.Random) -> str | None:
    """The kind of the fault, or None if the run ended first."""
    saved_step = max((int(p.name[5:]) for p in intact_checkpoints(folder)), default=0)
    trainers = launch(folder, processes)
    started = "training" if is_loop(folder) else "device "
    while started not in output_of(folder) and trainers[0].is_alive():
        time.sleep(0.005)
    time.sleep(dice.uniform(0.05, within))
    if dice.random() < 1 / 3:
        while not is_saving(folder) and trainers[0].is_alive():
            time.sleep(0.001)
        time.sleep(dice.uniform(0, 0.02))
    number = dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
    with suppress(psutil.NoSuchProcess, IndexError):
        alive = [psutil.Process(trainer.pid) for trainer in trainers if trainer.is_alive()]
        family = [*alive, *(worker for each in alive for worker in each.children())]
        for victim in family if dice.random() < 0.5 else [dice.choice(alive)]:
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(number)
    wait(trainers)

    output = output_of(folder)
    has_resumed = re.search(f"Resuming (at step|after batch) {saved_step},", output)
    if started not in output or (saved_step and not has_resumed):
        sys.exit(f"The run did not go on from step {saved_step}:\n{output}")
    RESUMES.update(re.findall(r"The resume is (checked|not checked|not exact)", output))
    if "The resume is not exact" in output:
        sys.exit(f"The check has stopped an honest run:\n{output}")
    if "finished at step" in output:
        return None
    # Between two epochs, a custom loop's process exits by itself, and process 0 may learn no more.
    has_lost_peer = is_loop(folder) and re.search("Connection (closed|reset) by peer", output)
    if number != signal.SIGKILL and f"Stopped by {number.name}" not in output:
        if has_lost_peer:
            return f"{number.name} to another process between epochs"
        sys.exit(f"{number.name} did not save:\n{output}")
    return number.name + " inside a save" * is_saving(folder)


def damage(file: Path, dice: random.Random) -> None:
    """In place, so that it reaches every checkpoint that links to the file."""
    content = file.read_bytes()
    start = dice.randrange(len(content) + 1)
    end = min(start + 4096, len(content))
    zeroed = content[:start] + bytes(end - start) + content[end:]
    flipped = content[:start] + bytes(b ^ 1 for b in content[start:][:1]) + content[start + 1 :]
    kinds = [None, b"", content[:start], zeroed, *[flipped] * (file.suffix == ".safetensors")]
    if (left := dice.choice(kinds)) is None:
        file.unlink()
    else:
        file.write_bytes(left)


def suffer(folder: Path, whole: Path, processes: int, dice: random.Random) -> Counter[str]:
    """Take one run to its end through faults. Returns their kinds, with "changed" if it has."""
    times = [(whole / name).stat().st_mtime for name in ("config.yaml", "summary.json")]
    faults, lost_rows = Counter[str](), []
    while kind := launch_and_stop(folder, processes, (times[1] - times[0]) / 8, dice):
        faults[kind] += 1
        chance, intact = dice.random(), intact_checkpoints(folder)
        last_two = sorted(folder.glob("checkpoints/step-*"))[-2:]
        if chance < 1 / 4 and len(last_two) == 2 and intact[-2:] == last_two:
            files = [checkpoint / name for checkpoint in last_two for name in SHARED]
            damage(dice.choice([file for file in files if file.exists()]), dice)
            faults["damage to a shared file"] += 1
        elif chance < 1 / 2:
            rows = figures(folder)
            files = [*folder.glob("*.*"), *folder.glob("tensorboard/*")]
            damage(dice.choice(sorted(files)), dice)
            faults["damage"] += 1
            left = figures(folder)
            lost_rows += [row for row in rows if row not in left]

    damage(folder / dice.choice(["model.safetensors", "best.safetensors", "summary.json"]), dice)
    faults["damage"] += 1
    has_ended, ours = wait(launch(folder, processes)), figures(folder)
    # A row that the damage has destroyed may stay away. No other row may, and none comes twice.
    expected = [row for row in figures(whole) if row in ours or row not in lost_rows]
    if not has_ended or tensors(folder) != tensors(whole) or ours != expected:
        faults["changed"] += 1
    return faults


def suffer_in_loop(folder: Path, whole: Path, processes: int, dice: random.Random) -> Counter[str]:
    """As `suffer`, for the custom loop."""
    times = [(whole / name).stat().st_mtime for name in ("checkpoints/.checkpoints.lock", RESULT)]
    faults = Counter[str]()
    while kind := launch_and_stop(folder, processes, (times[1] - times[0]) / 8, dice):
        faults[kind] += 1
        intact = intact_checkpoints(folder)
        if dice.random() < 1 / 2 and len(intact) > 1:
            files = [*intact[-1].glob("[mo]*.safetensors"), *folder.glob("checkpoints/.*.json")]
            damage(dice.choice(sorted(files)), dice)
            faults["damage"] += 1
    if (folder / RESULT).read_bytes() != (whole / RESULT).read_bytes():
        faults["changed"] += 1
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("trainlib").setLevel(logging.ERROR)  # The damage is no news here.
    dice, all_changed = random.Random(arguments.seed), 0
    with tempfile.TemporaryDirectory() as scratch:
        for (name, part), (processes, share) in product(SCRIPTS.items(), PROCESSES.items()):
            whole = Path(scratch, f"{name}-whole-{processes}")
            if not wait(launch(whole, processes)):
                sys.exit(f"The unbroken run has failed:\n{output_of(whole)}")
            faults, runs, changed = Counter[str](), 0, 0
            RESUMES.clear()
            while faults.total() < part * share * arguments.faults:
                folder = Path(scratch, f"{name}-{processes}-{runs}")
                run = suffer_in_loop if is_loop(folder) else suffer
                faults += run(folder, whole, processes, dice)
                runs, changed = runs + 1, changed + faults.pop("changed", 0)
            all_changed += changed
            print(f"{name}, {processes} process(es): {faults.total()} faults {dict(faults)}")
            print(f"  {runs - changed} of {runs} runs identical to the unbroken one")
            print(f"  {RESUMES['checked']} of {RESUMES.total()} resumes checked", flush=True)
    sys.exit(1 if all_changed else 0)


if __name__ == "__main__":
    main()
