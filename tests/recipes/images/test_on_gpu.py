"""The recipe on the simulated GPU."""

import json
from pathlib import Path

import pytest

from tests.gpu.test_simulated import on_gpu, waits_by_stage
from tests.recipes.files import without_figures
from tests.recipes.images.photos import class_folders
from tests.support import main, words

pytestmark = pytest.mark.slow


def waits_and_bytes(simulation, arguments):
    return waits_by_stage(simulation, arguments), simulation.bytes_sent


def test_validation_sends_uint8_waits_at_no_batch_and_scores_as_on_the_cpu():
    class_folders("photos/train"), class_folders("photos/val")
    options = "--data.path photos --data.size 64 --model.width 1 --train.epochs 3 --output_dir run"
    main(without_figures("recipes/images"), options)
    command = "--mode eval --output_dir run --eval.batch_size 2"
    main(command)
    expected = json.loads(Path("run/eval-val.json").read_text())["metrics"]
    Path("run/eval-val.json").unlink()

    stages, bytes_sent = on_gpu(waits_and_bytes, words(command))
    assert stages == [("eval step", [])] * 5
    assert 1 < bytes_sent / (12 * 64 * 64 * 3) < 2
    assert json.loads(Path("run/eval-val.json").read_text())["metrics"] == pytest.approx(expected)
