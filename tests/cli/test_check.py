import os
from pathlib import Path

import pytest

from tests.support import ROOT, write_recipe
from trainlib.cli.main import main

pytestmark = pytest.mark.slow


def check(capsys, code, *arguments):
    with pytest.raises(SystemExit) as caught:
        main(
            [
                "check",
                "--script",
                str(ROOT / "train.py"),
                *write_recipe(code).split(),
                "--train.batch_size",
                "16",
                *arguments,
            ]
        )
    output = capsys.readouterr()
    return caught.value.code, output.out.splitlines()[1:] or output.err


def test_a_sound_recipe_passes_and_nothing_is_left_behind(capsys):
    status, rows = check(capsys, "")
    assert status == 0 and [row.split()[-1] for row in rows] == ["holds"] * 5
    assert set(os.listdir()) <= {"mine.py", "__pycache__"}


def test_a_private_generator_is_named(capsys):
    code = """
class Points(Points):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return {"x": self.x[index] + self.rng.normal(), "y": self.y[index]}
"""
    status, (twice, *others, gradients) = check(capsys, code)
    assert status == 1 and twice.endswith("holds") and gradients.endswith("holds")
    assert all("FAILS" in row and "a private generator (dataset.rng)" in row for row in others)


def test_state_outside_the_state_dict_and_an_idle_parameter_are_named(capsys):
    code = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare, self.calls = nn.Linear(6, 3), nn.Linear(1, 1), 0

    def forward(self, x):
        return self.used(x) / (1 + self.calls)

    def on_step_after(self):
        self.calls += 1

def build_model():
    return Net()

del on_epoch_before, on_epoch_after
"""
    status, (twice, resumed, workers, two, gradients) = check(capsys, code)
    assert status == 1 and all(row.endswith("holds") for row in (twice, workers, two))
    assert "differs from step 4 on: state outside state_dict (model.calls" in resumed
    assert "no gradient for spare.bias, spare.weight" in gradients


def test_a_mistake_in_the_arguments_is_passed_on(capsys):
    status, message = check(capsys, "", "--model.widht", "3")
    assert status == 2 and "Did you mean 'width'" in message


OWN_LOOP = """
import torch, trainlib as tl
cfg = tl.parse_config(tl.Config)
weight = torch.ones(1, requires_grad=True)
for step in range(cfg.train.max_steps):
    weight.sum().backward()
    assert step == 0
"""


@pytest.mark.parametrize("script", ["own.py", ROOT / "examples/minimal.py"])
def test_a_script_with_a_loop_of_its_own_is_refused_at_once(capsys, script):
    Path("own.py").write_text(OWN_LOOP)
    status, message = check(capsys, "", "--script", str(script))
    assert status == 2 and "has a loop of its own" in message
    assert set(os.listdir()) <= {"mine.py", "own.py", "__pycache__"}
