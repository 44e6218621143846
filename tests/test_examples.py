import os
import re

import pytest

from tests.support import ROOT, assert_equal, fork, run_script, weights


def run_example(name, folder, updates_until_death=None):
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    updates = []

    def count(*_):
        updates.append(None)
        if len(updates) == updates_until_death:
            os._exit(9)

    register_optimizer_step_pre_hook(count)
    run_script(ROOT / "examples" / name, folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "processes", "models", "figure", "expected"),
    [
        ("minimal.py", 1, ["model"], "loss", 0.1),
        ("plain_loop.py", 1, ["model"], "loss", 0.09),
        ("plain_loop.py", 2, ["model"], "loss", 0.09),
        ("gan.py", 2, ["generator", "critic"], "radius", 2),
    ],
)
def test_an_example_learns_and_resumes_exactly(name, processes, models, figure, expected):
    statuses, whole, _ = fork(run_example, name, "whole", processes=processes)
    assert statuses == [0] * processes, whole
    assert float(re.findall(rf"{figure} (\S+)", whole)[-1]) == pytest.approx(expected, rel=0.3)
    assert fork(run_example, name, "killed", 333, processes=processes)[0] == [9] * processes
    _, resumed, _ = fork(run_example, name, "killed", processes=processes)
    assert "epoch 1:" not in resumed and resumed.splitlines()[-2:] == whole.splitlines()[-2:]
    for model in models:
        assert_equal(weights("killed", model), weights("whole", model))
