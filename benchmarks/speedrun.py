"""The time and accuracy of configs/speedrun.yaml and configs/fashion_mnist.yaml, in turns.

python -m benchmarks.speedrun [more arguments of train.py]

Each time is that of the whole command. The images have been read once before the first is taken.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
CONFIGS = ["speedrun", "fashion_mnist"]
ON_THE_TEST_IMAGES = ["data.holdout=0", "eval.split=test", "eval.every=null"]


def run(config: str, *options: str) -> tuple[float, float]:
    """The seconds, and the last validation's accuracy."""
    with tempfile.TemporaryDirectory() as folder:
        command = [str(Path(sys.executable).with_name("accelerate")), "launch", "--quiet"]
        command += [str(ROOT / "train.py"), "--config", str(ROOT / "configs" / f"{config}.yaml")]
        command += [*ON_THE_TEST_IMAGES, "--output_dir", folder, *sys.argv[1:], *options]
        began = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        summary = json.loads(Path(folder, "summary.json").read_bytes())
        return seconds, summary["metrics"]["val/accuracy"]


def main() -> None:
    run("speedrun", "--train.max_steps", "1")
    results: dict[str, list[tuple[float, float]]] = {config: [] for config in CONFIGS}
    for seed in range(3):
        for config in CONFIGS[:: -1 if seed % 2 else 1]:
            seconds, accuracy = run(config, "--seed", str(seed))
            results[config].append((seconds, accuracy))
            print(f"{config}, seed {seed}: {accuracy:.4f} in {seconds:.0f} s", flush=True)
    means = {c: list(map(statistics.mean, zip(*results[c], strict=True))) for c in CONFIGS}
    for config, (seconds, accuracy) in means.items():
        print(f"{config}, mean: {accuracy:.4f} in {seconds:.0f} s")
    print(f"Ratio of the times: {means['speedrun'][0] / means['fashion_mnist'][0]:.2f}")


if __name__ == "__main__":
    main()
