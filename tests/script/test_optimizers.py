"""Optimizers that keep state in their groups, take a closure, have modes, or have no lr."""

import json
import math
from pathlib import Path

import pytest
import schedulefree
import torch
from prodigyopt import Prodigy
from torch import nn

import trainlib as tl
from tests.plain import assert_trains_like, load, plain_loop, write
from tests.support import (
    ROOT,
    assert_equal,
    assert_same_run,
    column,
    main,
    summary,
    train,
    train_forked,
    weights,
)

pytestmark = pytest.mark.slow

VARIANTS = Path(__file__).with_name("variants")
SAM = (VARIANTS / "sam.py").read_text()
OWN_CLOSURE = """
def train_step(model, batch, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = compute_loss(model, batch)
        loss.backward()
        return loss
    loss = closure()
    optimizer.step(closure)
    return loss
"""
LOOSE = {"rtol": 1e-3, "atol": 1e-4}  # These optimizers amplify the rounding of a split batch.


@pytest.mark.parametrize("step", ["", OWN_CLOSURE], ids=["the script's step", "own step"])
def test_sam_gets_synced_and_clipped_gradients_in_its_closure(step):
    def update(model, optimizer, closure):
        closure()
        optimizer.step(closure)
        optimizer.param_groups[0]["lr"] *= 0.9

    expected = plain_loop("", lambda m: load(SAM).SAM(m.parameters(), 0.1), update=update, clip=0.5)
    options = "--optimizer.type plain_recipe.SAM --optimizer.lr 0.1 --train.clip_grad_norm 0.5"
    options += " --scheduler.type exp --scheduler.gamma 0.9"
    assert "warning" not in assert_trains_like(expected, SAM + step, options)


@pytest.mark.parametrize("step", ["", OWN_CLOSURE], ids=["the script's step", "own step"])
def test_lbfgs_is_synced_and_clipped(step):
    linear = "def layers(): return nn.Sequential(nn.Linear(8, 1))\n"  # Where LBFGS is not chaotic.

    def lbfgs(clip):
        return plain_loop(
            linear,
            lambda model: torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=4),
            update=lambda model, optimizer, closure: optimizer.step(closure),
            clip=clip,
        )

    options = "--optimizer.type LBFGS --optimizer.lr 0.1 --optimizer.max_iter 4"
    assert_trains_like(lbfgs(None), linear + step, options, **LOOSE)
    clipped = train("clipped", write(linear + step), options, "--train.clip_grad_norm 2")
    torch.testing.assert_close(weights(clipped), dict(lbfgs(2).state_dict()))
    assert (weights(clipped)["0.weight"] - weights("one")["0.weight"]).abs().max() > 0.01


def step_once(model, optimizer, accelerator):
    def compute_loss(model, x):
        return model(x)[0].sum()

    tl.train_step(model, torch.randn(4, 2), optimizer, accelerator, compute_loss=compute_loss)


def test_an_optional_closure_costs_no_second_pass(scaling_accelerator):
    model = nn.BatchNorm1d(2)
    step_once(model, Prodigy(model.parameters()), scaling_accelerator)
    assert model.num_batches_tracked == 1


def test_an_optimizer_that_needs_a_closure_refuses_fp16(scaling_accelerator):
    model = nn.BatchNorm1d(2)
    optimizer = load(SAM).SAM(model.parameters(), 1)
    with pytest.raises(tl.UserError, match="SAM computes the gradients again.*bf16"):
        step_once(model, optimizer, scaling_accelerator)


def test_prodigy_keeps_its_step_size_when_the_run_is_made_longer():
    options = "--optimizer.type prodigyopt.Prodigy --optimizer.lr null --optimizer.d0 1e-3"

    def prodigy(model):
        return Prodigy(model.parameters(), d0=1e-3)

    assert_trains_like(plain_loop("", prodigy), "", options, **LOOSE)
    train("one", write(""), options, "--train.epochs 6 --resume latest")
    assert_equal(weights("one"), dict(plain_loop("", prodigy, epochs=6).state_dict()))


def test_a_checkpoint_with_no_record_of_the_settings_keeps_prodigys_step_size_too(monkeypatch):
    options = f"{write('')} --optimizer.type prodigyopt.Prodigy --optimizer.lr 1"
    train("whole", options, "--train.epochs 6")
    with monkeypatch.context() as as_released:
        as_released.setattr("trainlib.run.run.optimizers_as_built", lambda objects: {})
        train("run", options)
    train("run", options, "--train.epochs 6 --resume latest")
    assert_equal(weights("run"), weights("whole"))


SCHEDULE_FREE = "--optimizer.type schedulefree.AdamWScheduleFree --optimizer.lr 0.05"
SWITCHING_HOOKS = """
def on_step_before(optimizer): optimizer.train()
def on_eval_before(optimizer): optimizer and optimizer.eval()
def on_eval_after(optimizer): optimizer and optimizer.train()
def on_run_after(optimizer): optimizer.eval()
"""


@pytest.mark.parametrize("hooks", ["", SWITCHING_HOOKS], ids=["no hooks", "hooks"])
def test_schedule_free_scores_and_saves_its_average(hooks):
    built = []

    def build_optimizer(model):
        built.append(schedulefree.AdamWScheduleFree(model.parameters(), lr=0.05))
        built[0].train()
        return built[0]

    expected = plain_loop("", build_optimizer)
    built[0].eval()
    assert "warning" not in assert_trains_like(expected, hooks, SCHEDULE_FREE, **LOOSE)
    assert_equal(weights("one"), dict(expected.state_dict()))
    assert_equal(
        weights(train("often", write(hooks), SCHEDULE_FREE, "--eval.every 1")), weights("one")
    )
    main("--mode eval --output_dir one")
    scored = json.loads(Path("one/eval-val.json").read_text())["metrics"]
    assert scored == summary("one")["best"]["metrics"]


def test_schedule_frees_own_warm_up_is_not_taken_for_a_rate_written_by_hand():
    model = nn.Linear(1, 1)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.5, warmup_steps=10)
    schedule = tl.build_scheduler(optimizer, type="exp", gamma=0.5, total_steps=9)
    optimizer.train()
    for _ in range(2):
        model(torch.ones(1)).backward()
        optimizer.step()
        schedule.step()
    assert schedule.get_last_lr() == [0.125]


def test_adafactor_takes_its_own_step_sizes():
    adafactor = pytest.importorskip("transformers.optimization").Adafactor
    options = "--optimizer.type transformers.optimization.Adafactor"
    with pytest.raises(tl.UserError, match="set optimizer.lr to null"):
        train("run", write(""), options)
    options += " --optimizer.lr null"
    with pytest.raises(tl.UserError, match="no learning rate to schedule"):
        train("run", write(""), options, "--scheduler.type cosine")
    assert_trains_like(plain_loop("", lambda model: adafactor(model.parameters())), "", options)


TWO = """
def build_optimizers(model, lr, decay=0.0):
    return {
        "body": torch.optim.SGD(model[0].parameters(), lr, momentum=0.9, weight_decay=decay),
        "head": torch.optim.Adam(model[2].parameters(), lr / 5, weight_decay=decay),
    }

def on_epoch_before(optimizer, progress):
    if progress.epoch == 1 and hasattr(optimizer, "param_groups"):
        tl.set_lr(optimizer, optimizer["body"].param_groups[0]["lr"] / 2)
"""


def test_a_recipes_optimizers_share_the_schedule_the_clipping_set_lr_and_the_log():
    steps = iter(range(12))

    def update(model, optimizers, closure):
        closure()
        step = next(steps)
        factor = (1 + math.cos(math.pi * step / 12)) / 2 * (0.5 if step >= 4 else 1)
        for optimizer, lr in zip(optimizers.values(), (0.05, 0.01), strict=True):
            optimizer.param_groups[0]["lr"] = lr * factor
            optimizer.step()

    expected = plain_loop(TWO, lambda m: load(TWO).build_optimizers(m, 0.05), update=update, clip=1)
    options = "--optimizer.lr 0.05 --scheduler.type cosine --train.clip_grad_norm 1 --log.every 1"
    output = assert_trains_like(expected, TWO, options)
    assert "body: SGD, for 0.weight, 0.bias" in output and "warning" not in output
    assert (column("one", "lr/body")[1], column("one", "lr/head")[1]) == (0.05, 0.01)

    train("one", write(TWO), options, "--optimizer.decay 0.3 --train.epochs 4 --resume latest")
    state = json.loads(Path("one/checkpoints/step-00000016/state.json").read_text())
    for name in ("optimizer.body", "optimizer.head"):
        assert state[name]["param_groups"][0]["weight_decay"] == 0.3
    assert (
        weights("one/checkpoints/step-00000016", "optimizer.head")["state.model.2.bias.step"] == 16
    )


ONE = """
def build_optimizers(model, lr):
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": lr / 5}]
    model.built = [torch.optim.Adam(groups, lr)]
    return model.built[0]

def on_step_before(model, optimizer):
    assert optimizer is model.built[0]
"""


def test_a_recipes_single_optimizer_reaches_hooks_as_it_is_and_is_scheduled_and_resumed():
    steps = iter(range(12))

    def update(model, optimizer, closure):
        closure()
        factor = (1 + math.cos(math.pi * next(steps) / 12)) / 2
        for group, lr in zip(optimizer.param_groups, (0.05, 0.01), strict=True):
            group["lr"] = lr * factor
        optimizer.step()

    expected = plain_loop(ONE, lambda model: load(ONE).build_optimizers(model, 0.05), update=update)
    options = "--optimizer.lr 0.05 --scheduler.type cosine --log.every 1"
    assert "warning" not in assert_trains_like(expected, ONE, options, on_two=False)
    assert column("one", "lr")[7] == pytest.approx(0.025)


def test_in_fp16_several_optimizers_skip_an_overflow_together(scaling_accelerator):
    model = load("").build_model()
    optimizers = [torch.optim.SGD(model[index].parameters(), 0.1) for index in (0, 2)]
    before, x = load("").build_model(), torch.ones(2, 8)

    def step(factor):
        def compute_loss(model, x):
            return model[0](x).sum() + factor * model[2].bias.half().float().sum()

        return tl.train_step(model, x, optimizers, scaling_accelerator, compute_loss=compute_loss)

    assert step(100)["skipped"]
    assert_equal(model.state_dict(), before.state_dict())
    assert not step(1)["skipped"]
    moves = [(before[index].bias - model[index].bias)[0].item() for index in (0, 2)]
    assert moves == pytest.approx([0.2, 0.1])


@pytest.mark.parametrize("processes", [1, 2])
def test_the_gan_recipe_learns_and_resumes_exactly(processes):
    options = f"--recipe {ROOT}/examples/gan_recipe.py --train.batch_size 128 --train.epochs 10"
    _, output = train_forked("whole", options, processes=processes)
    assert "warning" not in output
    assert column("whole", "train_epoch/radius")[500] == pytest.approx(2, rel=0.25)
    train_forked("rest", options, "--resume whole/checkpoints/step-00000400", processes=processes)
    assert_equal(weights("rest"), weights("whole"))


MUON = (
    "--optimizer.type Muon --optimizer.lr 0.02 --optimizer.rest.type AdamW --optimizer.rest.lr 3e-3"
)
CONVOLUTIONAL = """
def layers():
    return nn.Sequential(
        nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 6, 2), nn.Flatten(), nn.Tanh(), nn.Linear(6, 1)
    ).to(memory_format=torch.channels_last)
"""
SAME_AS_LINEAR = """
def build_model():
    torch.manual_seed(0)
    kernel = layers()
    model = nn.Sequential(nn.Identity(), nn.Linear(8, 6), nn.Identity(), nn.Tanh(), kernel[4])
    model[1].load_state_dict({"weight": kernel[1].weight.flatten(1), "bias": kernel[1].bias})
    return model
"""


def test_muon_trains_a_kernel_as_torchs_muon_trains_the_same_matrix():
    def both(model):
        rest = [model[1].bias, *model[4].parameters()]
        return torch.optim.Muon([model[1].weight], lr=0.02), torch.optim.AdamW(rest, lr=3e-3)

    def update(model, optimizers, closure):
        closure()
        for optimizer in optimizers:
            optimizer.step()

    expected = plain_loop(CONVOLUTIONAL + SAME_AS_LINEAR, both, update=update)
    expected[1].weight.data = expected[1].weight.data.view(6, 2, 2, 2)
    # Muon rounds its updates to bfloat16, and in all they move a weight by about 0.1.
    output = assert_trains_like(expected, CONVOLUTIONAL, MUON, rtol=0, atol=2e-3)
    assert "muon: Muon, for 1.weight\n" in output
    assert "rest: AdamW, for 1.bias, 4.weight, 4.bias" in output
    assert "warning" not in output


def test_muon_takes_a_thawed_layer_and_resumes_under_a_torch_scheduler():
    code = """
def build_model():
    model = layers()
    model[0].requires_grad_(False)
    return model

def on_epoch_after(model):
    model.requires_grad_(True)
"""
    options = f"{write(code)} {MUON} --scheduler.type OneCycleLR --scheduler.max_lr 0.05"
    train("whole", options)
    first = weights("whole/checkpoints/step-00000001")
    assert (weights("whole")["0.weight"] - first["0.weight"]).abs().max() > 0.01
    assert_same_run(train("rest", options, "--resume whole/checkpoints/step-00000006"), "whole")


def test_an_optimizer_of_another_type_keeps_the_multiplier_beside_the_others():
    recipe = write("def on_epoch_after(optimizer, progress): tl.scale_lr(optimizer, 0.5)")
    train("run", recipe, MUON, "--train.epochs 1")
    train("run", recipe, MUON, "--train.epochs 2 --optimizer.rest.type SGD --resume latest")
    assert (column("run", "lr/muon")[8], column("run", "lr/rest")[8]) == (0.01, 1.5e-3)


@pytest.mark.parametrize(
    "built",
    [
        """{"a": tl.build_optimizer(model[:3], type="Muon", lr=0.02, rest={"type": "Adam"}),
            "b": torch.optim.Adam(model[3].parameters())}""",
        '{"only": SAM(model.parameters(), 0.05)}',
    ],
    ids=["nested", "alone with a closure"],
)
def test_a_recipe_may_return_combined_optimizers_or_a_single_one(built):
    deeper = "def layers(): return nn.Sequential(*(nn.Linear(8, n) for n in (8, 8, 8, 1)))\n"
    recipe = write(f"{SAM}{deeper}def build_optimizers(model): return {built}")
    first, last = weights(train("whole", recipe) / "checkpoints/step-00000001"), weights("whole")
    assert not any(torch.equal(first[name], last[name]) for name in last)
    assert_same_run(train("rest", recipe, "--resume whole/checkpoints/step-00000006"), "whole")
