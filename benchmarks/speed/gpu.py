"""The benchmark of `make gpu`. It needs the extra `bench`, and downloads nothing.

python -m benchmarks.speed.gpu [--device cpu] [--rounds 3]
"""

import argparse
import os
from importlib.util import find_spec

import torch

from . import costs, gpu_works
from .trials import Rows, choose_device, device, entry, forks, in_turns, median, ratio, show, trial

SECONDS_FOR_A_ROW = 60  # On a slow GPU there are fewer rounds, so that the whole stays short.


def steps(rounds: int) -> Rows:
    loops = {"hand-tuned": gpu_works.by_hand, "trainlib": gpu_works.trainlib}
    if find_spec("lightning"):
        loops["Lightning"] = gpu_works.lightning
    for name, build in gpu_works.WORKS.items():
        contenders = {
            title: entry(loop, build, threads=_threads()) for title, loop in loops.items()
        }
        results = in_turns(contenders, rounds, seconds=SECONDS_FOR_A_ROW)
        for other in ("hand-tuned", "Lightning"):
            work = f"{name} step: trainlib / {other}"
            if other not in results:
                yield work, "not run", "It is not installed."
                continue
            ours, theirs = results["trainlib"], results[other]
            medians = f"{1e3 * median(ours):.2f} / {1e3 * median(theirs):.2f} ms"
            yield work, ratio(ours, theirs), f"{medians}, rounds: {len(ours)}"


def _threads() -> int:
    return min(4, os.cpu_count() or 1) if device() == "cuda" else 1


def rows(rounds: int) -> Rows:
    yield from steps(rounds)
    gap = trial(gpu_works.resume)["gap"]
    yield "Small GPT, resumed halfway", "differs" if gap else "exact", f"largest gap {gap:.3g}"
    width = 2500 if device() == "cuda" else 500
    yield from costs.save_rows(rounds, width, _threads(), seconds=SECONDS_FOR_A_ROW / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    choose_device(arguments.device)
    if not find_spec("torchvision"):
        parser.error('ResNet-50 comes from torchvision. Run: pip install -e ".[bench]"')
    forks.set_forkserver_preload(["torch._dynamo", "trainlib.run.run", "lightning", "torchvision"])
    name = torch.cuda.get_device_name() if device() == "cuda" else "A CPU, with tiny models"
    print(f"{name}; torch {torch.__version__}\n")
    show(rows(arguments.rounds))


if __name__ == "__main__":
    main()
