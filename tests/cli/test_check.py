import os
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import RELEASED_SCRIPT, ROOT, write_recipe
from trainlib.cli.main import main
from trainlib.cli.trial import Trial

pytestmark = pytest.mark.slow

RUN_TRIAL = Trial.run


@pytest.fixture(autouse=True)
def forks_only(monkeypatch):
    """The first trial's new interpreter takes longer than all the other trials together."""
    monkeypatch.setattr(Trial, "run", lambda trial: RUN_TRIAL(replace(trial, is_fork=True)))


def check(capsys, code, *arguments):
    with pytest.raises(SystemExit) as caught:
        main(
            [
                "check",
                "--script",
                str(ROOT / "train.py"),
                *write_recipe(f"del loss_per_micro_batch\n{code}").split(),
                "--train.batch_size",
                "16",
                *arguments,
            ]
        )
    output = capsys.readouterr()
    rows = {line[:34].strip(): line[34:] for line in output.out.splitlines()[1:] if line[0] != " "}
    return caught.value.code, rows or output.err


def faulty_recipe(name):
    return (Path(__file__).parent / "faulty_recipes" / f"{name}.py").read_text()


def failures(rows):
    return {title: verdict for title, verdict in rows.items() if verdict != "holds"}


RESUMED = "killed at step 5, resumed from 3"
THAW = """
def on_run_before(model, progress):
    model[0].requires_grad_(progress.epoch >= 2)

on_epoch_before = on_run_before
"""


def test_a_sound_recipe_that_thaws_a_layer_passes_and_nothing_is_left_behind(capsys):
    status, rows = check(capsys, THAW)
    assert status == 0 and list(rows.values()) == ["holds"] * 8
    assert set(os.listdir()) <= {"mine.py", "__pycache__"}


def test_state_that_is_carried_from_step_to_step_names_its_buffer_and_its_hook(capsys):
    code = faulty_recipe("carried_state") + "del on_epoch_before, on_epoch_after"
    status, rows = check(capsys, code, "--train.shuffle", "false")
    assert status == 1 and set(failures(rows)) == {"validating less often", "on 2 processes"}
    assert "on_eval_before" in rows["validating less often"]
    assert "FAILS" in rows["on 2 processes"] and "(carried)" in rows["on 2 processes"]


def test_rounding_that_adam_amplifies_is_no_fault_and_no_validation_is_not_tried(capsys):
    code = """
def build_data():
    return {"train": Points(203, 1, 0.1)}

def build_model():  # The first bias has no gradient but for rounding, which Adam makes a full step.
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
"""
    status, rows = check(capsys, code, "--train.micro_batch_size", "4")
    assert status == 0 and list(failures(rows)) == ["validating less often"]
    assert rows["validating less often"].startswith("not tried")


def test_trials_that_could_not_have_failed_are_not_tried(capsys):
    code = """
def train_step(model, batch, optimizer):
    optimizer.zero_grad()
    (loss := compute_loss(model, batch)["loss"]).backward()
    optimizer.step()
    return loss
"""
    status, rows = check(capsys, code, "--scheduler.type", "plateau")
    assert status == 0 and set(failures(rows)) == {"validating less often", "on 2 processes"}
    assert all(row.startswith("not tried") for row in failures(rows).values())


def test_nothing_holds_of_weights_that_never_change(capsys):
    status, rows = check(capsys, "del on_epoch_before, on_epoch_after", "--optimizer.lr", "0")
    assert status == 1 and "holds" not in rows.values()


def test_state_outside_the_state_dict_and_an_idle_parameter_are_named(capsys):
    code = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare, self.calls = nn.Linear(6, 3), nn.Linear(1, 1), {"all": 0}

    def forward(self, x):
        self.calls["all"] += self.training
        return self.used(x) / (1 + self.calls["all"])

def build_model():
    return Net()

del on_epoch_before, on_epoch_after
"""
    status, rows = check(capsys, code)
    resumed, gradients = rows[RESUMED], rows["every parameter gets a gradient"]
    assert status == 1 and "step 4" in resumed and "model.calls" in resumed
    assert "spare.bias, spare.weight" in gradients


def test_an_optimizer_that_is_not_saved_is_named(capsys):
    code = "def on_run_before(model): model.second = torch.optim.Adam(model.parameters())\n"
    status, message = check(capsys, code + "def on_backward_after(model): model.second.step()")
    assert status == 2 and "state of an optimizer (Adam)" in message


def test_faults_of_optimizers_of_validation_and_of_the_loss_are_each_named(capsys):
    status, rows = check(capsys, faulty_recipe("three_faults"))
    named = {
        "every gradient has an optimizer": "0.weight, 0.bias",
        "validating less often": "on_eval_after",
        "a batch against its parts": "",
    }
    assert status == 1 and "step 3" in rows["validating less often"]
    for title, name in named.items():
        assert rows[title].startswith("FAILS") and name in rows[title]
    assert rows["the same command twice"] == rows["with 2 loader workers"] == "holds"


def test_the_order_of_a_set_is_found_though_most_trials_are_forks(capsys, monkeypatch):
    monkeypatch.setattr(Trial, "run", RUN_TRIAL)
    code = "def on_step_after(model): model[0].weight.data[0, 0] = hash('a') % 9973 / 9973"
    status, rows = check(capsys, code)
    assert status == 1 and rows["the same command twice"].startswith("FAILS")
    assert rows["on 2 processes"] != "holds"


def test_a_mistake_in_the_arguments_is_passed_on(capsys):
    status, message = check(capsys, "", "--model.widht", "3")
    assert status == 2 and "'width'" in message


NO_RUN = """
import trainlib as tl
cfg, accelerator = tl.parse_config(tl.Config), tl.build_accelerator()
recipe = tl.Recipe(cfg, accelerator)
loader = recipe.build_loader(recipe.build_data(), "train", training=True)
model, hooks = recipe.build_model(), tl.Hooks()
optimizer = recipe.build_optimizer(model)
prepared = tl.prepare_model(model, recipe.compute_loss, accelerator)
while True:
    tl.train_one_epoch(prepared, loader, optimizer, accelerator, hooks=hooks)
"""


def test_what_only_a_run_watches_is_not_said_to_hold_without_one(capsys):
    Path("no_run.py").write_text(NO_RUN)
    status, rows = check(capsys, "", "--script", "no_run.py")
    assert status == 1 and rows[RESUMED].startswith("FAILS")
    assert rows["every gradient has an optimizer"].startswith("not tried")


OWN_LOOP = """
import torch, trainlib as tl
cfg = tl.parse_config(tl.Config)
weight = torch.ones(1, requires_grad=True)
for step in range(10**6):
    weight.sum().backward()
    torch.optim.SGD([weight]).step()
    assert step == 0
"""


@pytest.mark.parametrize("script", ["own.py", "own_in_run.py", ROOT / "examples/minimal.py"])
def test_a_script_with_a_loop_of_its_own_is_refused_at_once(capsys, script):
    Path("own.py").write_text(OWN_LOOP)
    in_run = "(lambda *_, **__: optimizer.step())("
    Path("own_in_run.py").write_text(
        RELEASED_SCRIPT.read_text().replace("tl.train_one_epoch(", in_run)
    )
    status, message = check(capsys, "", "--script", str(script))
    assert status == 2 and "has a custom training loop" in message
    assert set(os.listdir()) <= {"mine.py", "own.py", "own_in_run.py", "__pycache__"}
