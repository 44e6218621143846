"""Launch short runs of 3 processes on a busy machine, and count those that do not exit with 0.

    python benchmarks/exits.py [--launches 100] [--at-once 2]

The launches keep each other waiting for the cores. Raise --at-once on a machine with many.
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent


def exits_cleanly(folder: Path) -> bool:
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=3"]
    command += ["--local-addr=127.0.0.1", str(HERE.parent / "train.py")]
    command += ["--recipe", str(HERE / "fault_recipe.py"), "--train.max_steps", "4"]
    done = subprocess.run([*command, "--output_dir", str(folder)], capture_output=True, text=True)
    if done.returncode:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=100)
    parser.add_argument("--at-once", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.at_once) as pool:
        folders = [Path(scratch, str(number)) for number in range(arguments.launches)]
        clean = sum(pool.map(exits_cleanly, folders))
    print(f"{clean} of {arguments.launches} launches exited with 0")
    sys.exit(0 if clean == arguments.launches else 1)


if __name__ == "__main__":
    main()
