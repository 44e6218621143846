"""Does the range that `trainlib lr` gives hold the best rate? Train with a sweep of rates.

python -m benchmarks.lr [TASK]...
"""

import argparse
import tempfile
import time
from pathlib import Path

import train
import trainlib as tl
from trainlib.cli.lr import find_lr

ROOT = Path(__file__).parent.parent
TASKS = {
    "images": ("default.yaml", ""),
    "frame_order": ("frame_order.yaml", "--train.max_steps 400"),
}
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
QUIETLY = "--eval.every null --checkpoint.every null --log.level error"


def score(arguments: list[str], lr: float) -> str:
    """The last validation's loss and the config's own metric, with the config's schedule."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            options = [*QUIETLY.split(), "--optimizer.lr", str(lr), "--output_dir", folder]
            summary = train.main([*arguments, *options])
        except tl.RunError:
            return "diverged"
    names = "val/loss", f"val/{summary['settings']['eval.metric']}"
    return "  ".join(f"{name} {summary['metrics'][name]:.4f}" for name in names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(TASKS)}")
    parser.add_argument("--pictures", type=Path, default="runs/lr", help="default: runs/lr")
    given = parser.parse_args()
    for task in given.tasks or TASKS:
        config, options = TASKS[task]
        arguments = ["--config", str(ROOT / "configs" / config), *options.split()]
        picture = given.pictures / f"{task}.png"
        low, high = find_lr(ROOT / "train.py", arguments, 1e-6, 10, 141, picture) or (0, 0)
        for lr in RATES:
            began = time.process_time()
            line = f"{task}  lr {lr:<7g} {score(arguments, lr)}"
            mark = "  in the range" if low <= lr <= high else ""
            print(f"{line}  {time.process_time() - began:.0f} s of CPU{mark}", flush=True)


if __name__ == "__main__":
    main()
