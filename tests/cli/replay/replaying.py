"""Run `trainlib replay`, and plant faults for it to find."""

import json
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest

import trainlib as tl
from tests.support import assert_equal, snapshot, train, weights, words
from trainlib.cli.main import main

EVERY_STEP = "--checkpoint.every 1 --checkpoint.keep null"
SHORT = "--data.size 48 --log.every 2"  # 3 epochs of 3 steps.
PLAIN = "--model.norm false --model.dropout 0"


def planted(change):
    """Code for `write_recipe` that changes the training set, `points`."""
    return f"""
sound_data = build_data
def build_data(size: int = 203, noise: float = 0.1):
    data = sound_data(size, noise=noise)
    points = data["train"]
    {change}
    return data
"""


POISON = planted("points.x[77, 2] = float('nan')")


def failed_run(*options):
    """Train into run/ until a step is not finite. Returns the message."""
    with pytest.raises(tl.RunError) as caught:
        train("run", *options)
    return str(caught.value)


def replay(*options, run="run", draw=False):
    """The report, which is in found/. The run must stay as it is. Drawing doubles the time."""
    before = snapshot(run)
    drawing = nullcontext() if draw else patch("trainlib.cli.replay.report._draw_layers")
    with drawing, pytest.raises(SystemExit) as caught:
        main(["replay", str(run), "--to", "found", *words(*options)])
    assert snapshot(run) == before
    if caught.value.code:
        return caught.value.code
    return json.loads(Path("found/report.json").read_bytes(), parse_constant=pytest.fail)


def assert_is_the_runs_step(report, run="run"):
    assert report["logged_figures"]["exact"], report["logged_figures"]
    checkpoint = f"{run}/checkpoints/step-{report['step']:08d}"
    assert_equal(weights("found", "weights-after"), weights(checkpoint))
