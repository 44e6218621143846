import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.system
def test_the_gpu_benchmark_runs_on_a_cpu():
    pytest.importorskip("torchvision")
    command = [sys.executable, "-m", "benchmarks.speed.gpu", "--device", "cpu", "--rounds", "1"]
    table = subprocess.check_output(command, cwd=ROOT, text=True)
    for work in ("Small MLP", "ResNet-50", "Small GPT"):
        assert f"| {work} step: trainlib / hand-tuned |" in table
    assert "resumed halfway | exact |" in table and "first 24 MB save" in table
