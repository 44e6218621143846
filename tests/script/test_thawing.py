"""What trains can change during a run."""

from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.plain import SGD, assert_trains_like, load, plain_loop, write
from tests.support import FSDP, assert_equal, column, train, train_forked, weights

pytestmark = pytest.mark.slow

FROZEN = """
def build_model():
    torch.manual_seed(0)
    model = layers()
    model[0].requires_grad_(False)
    return model
"""
THAW = """
def on_epoch_before(model, progress):
    if progress.epoch == 1:
        model[0].requires_grad_(True)
"""
THAW_AND_ADD = """
def on_epoch_after(model, optimizer, progress):
    if progress.epoch == 0:
        model[0].requires_grad_(True)
        {}
"""
ON_AND_OFF = """
def on_step_before(model, progress):
    model[0].requires_grad_(progress.step % 3 == 2)
    model[2].requires_grad_(progress.step % 3 != 2)
"""


def over_trainable(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05, momentum=0.9)


@pytest.mark.parametrize("hook", [THAW, ON_AND_OFF], ids=["once", "on and off"])
@pytest.mark.parametrize("killed_after", [3, 6])
def test_a_thawed_layer_trains(hook, killed_after):
    expected = plain_loop(FROZEN + hook, clip=1)
    assert (expected[0].weight - load(FROZEN).build_model()[0].weight).abs().max() > 0.01
    options = f"{SGD} --train.clip_grad_norm 1 --train.micro_batch_size 4"
    output = assert_trains_like(expected, FROZEN + hook, options, killed_after=killed_after)
    assert "warning" not in output


@pytest.mark.parametrize(
    "line",
    [
        'optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})',
        'optimizer.add_param_group({"params": model[0].weight}); model[0].bias.detach_()',
    ],
    ids=["own lr", "one tensor"],
)
def test_a_layer_that_a_hook_adds_to_the_optimizer_trains(line):
    code = FROZEN + THAW_AND_ADD.format(line)
    assert_trains_like(plain_loop(code, over_trainable), code)


def test_an_added_group_follows_the_schedule_alike_across_a_kill_just_after_it_was_added():
    line = 'optimizer.add_param_group({"params": model[0].named_parameters(), "lr": 0.01})'
    options = f"{write(FROZEN + THAW_AND_ADD.format(line))} {SGD} --scheduler.type cosine"
    train("whole", options)
    train("rest", options, "--resume whole/checkpoints/step-00000004")
    assert_equal(weights("rest"), weights("whole"))
    assert column("rest", "lr/1")[12] == pytest.approx(column("rest", "lr")[12] / 5)


def test_a_layer_that_a_rule_froze_joins_at_its_own_rate_and_follows_a_new_lr():
    rules = "[{match: '0', freeze: true, lr_mult: 0.1}]"
    Path("rule.yaml").write_text(f"optimizer: {{paramwise_options: {{rules: {rules}}}}}")
    options = f"--config rule.yaml {write(THAW)} {SGD} --scheduler.type exp --scheduler.gamma 0.9"

    def update(model, optimizer, closure):
        closure()
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] *= 0.9

    def in_groups(model):
        groups = [{"params": model[2].parameters()}, {"params": model[0].parameters(), "lr": 0.005}]
        return torch.optim.SGD(groups, 0.05, momentum=0.9)

    train("run", options)
    expected = plain_loop(FROZEN + THAW, in_groups, update=update)
    torch.testing.assert_close(weights("run"), dict(expected.state_dict()))
    train("run", options, "--optimizer.lr 0.5 --train.epochs 4 --resume latest")
    assert column("run", "lr/0")[16] == pytest.approx(0.05 * 0.9**15)


def test_a_thawed_layer_trains_under_fsdp():
    train_forked("run", write(FROZEN + THAW), SGD, processes=2, **FSDP)
    torch.testing.assert_close(weights("run"), dict(plain_loop(FROZEN + THAW).state_dict()))


def test_in_a_loop_of_ones_own_it_trains_too():
    def build_optimizer(model):
        return tl.build_optimizer(model, type="SGD", lr=0.05, momentum=0.9)

    assert_equal(
        plain_loop(FROZEN + THAW, build_optimizer).state_dict(),
        plain_loop(FROZEN + THAW).state_dict(),
    )


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_thawed_layer_that_a_second_optimizer_steps_too_is_refused(ours_first):
    model = load(FROZEN).build_model()
    both = [tl.build_optimizer(model, type="SGD", lr=0.1), torch.optim.SGD(model[0].parameters())]

    def step():
        model(torch.ones(8)).backward()
        for optimizer in both if ours_first else reversed(both):
            optimizer.step()

    step()
    model.requires_grad_(True)
    with pytest.raises(tl.UserError, match="twice: 0.weight, 0.bias"):
        step()


def test_optimizers_may_share_what_is_frozen_and_a_new_one_may_take_over(accelerator):
    base = torch.nn.Linear(2, 2).requires_grad_(False)
    models = [torch.nn.Sequential(base, torch.nn.Linear(2, 1)) for _ in range(2)]
    old = [tl.build_optimizer(model, type="SGD", lr=0.1) for model in models]
    tl.train_step(models[0], torch.ones(1, 2), old, accelerator)
    expected = base.requires_grad_(True).bias - 0.1 * models[0][1].weight[0]
    new = tl.build_optimizer(models[0], type="SGD", lr=0.1)
    tl.train_step(models[0], torch.ones(1, 2), new, accelerator)
    torch.testing.assert_close(base.bias, expected)


def test_the_header_counts_only_what_trains(capsys):
    train("run", write(FROZEN), "--train.max_steps 1")
    assert "default: 17 parameters" in capsys.readouterr().out


FROZEN_AT_EACH_LAUNCH = "def on_run_before(model): model[0].requires_grad_(False)\n"


def test_a_thaw_outlasts_the_hook_that_freezes_at_each_launch():
    assert_trains_like(plain_loop(FROZEN + THAW), FROZEN_AT_EACH_LAUNCH + THAW)


def test_lbfgs_says_how_to_thaw_and_that_works():
    options = "--optimizer.type LBFGS --optimizer.max_iter 1"
    with pytest.raises(tl.UserError, match="LBFGS cannot take in.*0.weight.*on_run_before"):
        train("refused", write(FROZEN + THAW), options)
    expected = plain_loop(
        FROZEN + THAW,
        lambda model: torch.optim.LBFGS(model.parameters(), lr=1e-3, max_iter=1),
        update=lambda model, optimizer, closure: optimizer.step(closure),
    )
    train("run", write(FROZEN_AT_EACH_LAUNCH + THAW), options)
    assert_equal(weights("run"), dict(expected.state_dict()))
