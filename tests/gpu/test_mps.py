"""The quick start, on a simulation of Apple's GPU."""

import pytest
import torch

from tests.cli.replay.replaying import replay
from tests.gpu.simulation import install
from tests.recipes.test_configs import prepare
from tests.support import fork, main, summary
from trainlib.cli.trial import Trial

pytestmark = pytest.mark.slow

SHORT = "--train.max_samples 16 --eval.max_samples 8 --train.batch_size 8 --train.max_steps 2"


def mistakes():
    device, raised = install("mps").device, []
    images = torch.ones(2, 3, 4, 4, device=device).contiguous(memory_format=torch.channels_last)
    norm = torch.nn.BatchNorm2d(3).to(device)
    for mistake in (images.double, torch.accelerator.current_stream, lambda: norm(images)):
        with pytest.raises((TypeError, RuntimeError)) as error:
            mistake()
        raised.append(str(error.value))
    return raised


def test_the_simulation_refuses_float64_streams_and_channels_last():
    statuses, output, results = fork(mistakes)
    assert statuses == [0], output
    assert [text.split()[-1] for text in results[0]] == ["float64", "streams", "channels-last"]


def train_on_mps(*commands):
    install("mps")
    for command in commands:
        main(*command)


class TrialOnMps(Trial):
    def _run_script(self, *arguments):
        install("mps")
        self.environment["ACCELERATE_TORCH_DEVICE"] = "mps"
        super()._run_script(*arguments)


def test_the_quick_start_trains_with_timing_and_is_replayed(monkeypatch):
    options = SHORT, "--model.width 4 --log.timing true --log.every 1 --output_dir run"
    statuses, output, _ = fork(train_on_mps, options)
    assert statuses == [0] and "device     mps" in output, output
    monkeypatch.setattr("trainlib.cli.replay.retraining.Trial", TrialOnMps)
    report = replay("--step 2")
    assert report["logged_figures"]["exact"] and not report["error"] and report["layers"], report


def test_the_depth_recipe_trains():
    statuses, output, _ = fork(train_on_mps, prepare("depth_mono"))
    assert statuses == [0] and summary("runs/depth_mono")["status"] == "finished", output
