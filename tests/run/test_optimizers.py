"""What a resume under other settings makes of the optimizers."""

from pathlib import Path

import pytest

from tests.support import edit_script, train_forked, write_recipe
from trainlib.checkpoint.store import read_state

pytestmark = pytest.mark.slow

SECOND_OPTIMIZER = {
    '    if not run.resume({**state, "loader": loader}):': """
        second = state["second"] = tl.build_optimizer(model, **cfg.optimizer)
        state["decay"] = torch.optim.lr_scheduler.ExponentialLR(second, 0.5)
        hooks.on("epoch:after")(lambda: (second.step(), state["decay"].step()))
        if not run.resume({**state, "loader": loader}):"""
}


def saved(name, step):
    return read_state(Path(f"run/checkpoints/step-{step:08d}"), name)


def test_every_optimizer_takes_the_new_settings_and_keeps_its_place_in_its_schedule():
    script = edit_script(SECOND_OPTIMIZER)
    train_forked("run", "--train.epochs 2 --optimizer.lr 0.08", script=script)
    changed = "--optimizer.weight_decay 0.3 --optimizer.lr 0.04"
    train_forked("run", changed, "--resume latest", script=script)
    first, second = (saved(name, 39)["param_groups"][0] for name in ("optimizer", "second"))
    assert (first["weight_decay"], second["weight_decay"]) == (0.3, 0.3)
    assert (first["lr"], second["lr"]) == (0.04, pytest.approx(0.04 / 8))
    assert saved("second", 39)["state"]["0.weight"]["step"] == 3


def test_every_optimizer_of_another_type_starts_afresh():
    script = edit_script(SECOND_OPTIMIZER)
    train_forked("run", "--train.epochs 2", script=script)
    _, output = train_forked("run", "--optimizer.type RMSprop --resume latest", script=script)
    assert "'optimizer' starts afresh" in output and "'second' starts afresh" in output


def test_what_a_hook_has_set_in_a_group_outlasts_a_change_of_other_settings():
    recipe = write_recipe(
        "def on_step_after(optimizer, progress):\n"
        "    if progress.step == 5: optimizer.param_groups[0]['eps'] = 0.5\n"
    )
    train_forked("run", recipe, "--train.epochs 2")
    train_forked("run", recipe, "--optimizer.weight_decay 0.3 --resume latest")
    group = saved("optimizer", 39)["param_groups"][0]
    assert (group["eps"], group["weight_decay"]) == (0.5, 0.3)
