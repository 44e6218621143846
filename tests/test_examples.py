import os
import re
import shutil
from pathlib import Path

import optuna
import pytest

from tests.support import ROOT, assert_equal, column, fork, main, run_script, summary, weights
from trainlib.cli.check import check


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


RECIPES = {
    "contrastive": ("--train.batch_size 250 --train.epochs 2 --optimizer.lr 3e-3", "found", 0.1),
    "segmentation": (
        "--train.batch_size 16 --train.epochs 2 --optimizer.lr 0.02 --eval.metric miou "
        "--eval.goal max",
        "miou",
        0.7,  # Finding the shapes, and calling all of them squares, gives 0.53.
    ),
    "text_classification": (
        # A new encoder can only learn 90 texts by heart, so it is scored on those.
        "--train.batch_size 8 --train.epochs 20 --optimizer.lr 5e-3 --train.group_by_length "
        "--data.path requests.csv --data.val_path requests.csv",
        "accuracy",
        0.7,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_an_example_recipe_learns(name):
    options, figure, least = RECIPES[name]
    recipe = ROOT / f"examples/{name}.py"
    shutil.copy(ROOT / "examples/requests.csv", ".")
    main("--recipe", recipe, options, "--eval.at_start --output_dir run")
    first, *_, last = column("run", f"val/{figure}").values()
    assert first < least < last


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_an_example_recipe_passes_the_check(name):
    recipe = str(ROOT / f"examples/{name}.py")
    assert check(ROOT / "train.py", ["--recipe", recipe, "--train.batch_size", "16"])


def read_study(folder):
    study = optuna.load_study(study_name="study", storage=f"sqlite:///{folder}/study.db")
    return [(t.state.name, t.params, t.intermediate_values, t.value) for t in study.trials]


@pytest.mark.slow
def test_the_optuna_study_prunes_and_goes_on_in_the_trial_that_was_killed():
    statuses, output, _ = fork(run_example, "optuna_study.py", "whole")
    assert statuses == [0], output
    whole = read_study("whole")
    pruned = [number for number, trial in enumerate(whole) if trial[0] == "PRUNED"]
    assert len(whole) == 10 and pruned and summary(f"whole/trial-{pruned[0]}")["step"] < 78

    assert fork(run_example, "optuna_study.py", "killed", 78 + 30)[0] == [9]  # 78 steps a trial.
    assert [trial[0] for trial in read_study("killed")] == ["COMPLETE", "RUNNING"]
    statuses, output, _ = fork(run_example, "optuna_study.py", "killed")
    assert statuses == [0] and "trial 0:" not in output and read_study("killed") == whole
    assert "Resuming at step 26" in Path("killed/trial-1/train.log").read_text()
    assert_equal(weights("killed/trial-1"), weights("whole/trial-1"))
