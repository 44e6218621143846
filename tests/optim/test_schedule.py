import math

import pytest
import torch
from torch import nn

import trainlib as tl
from tests.support import on_processes

B, M, T = 0.4, 0.01, 20


def build(**options):
    optimizer = tl.build_optimizer(
        nn.Linear(1, 1), type="SGD", lr=B, momentum=0.9, paramwise_options={"bias_lr_mult": 2}
    )
    return optimizer, tl.build_scheduler(optimizer, total_steps=T, steps_per_epoch=4, **options)


def rates(scheduler, steps=T):
    seen = []
    for _ in range(steps):
        weight, bias = scheduler.get_last_lr()
        assert bias == pytest.approx(2 * weight)
        seen.append(weight)
        scheduler.step()
    return seen


FORMULAS = [
    ({"type": "constant"}, lambda t, n, ep: B),
    (
        {"type": "step", "step_size": "2ep", "gamma": 0.5},
        lambda t, n, ep: B * 0.5 ** (t // (2 * ep)),
    ),
    (
        {"type": "step", "milestones": ["1ep", "60%"]},
        lambda t, n, ep: B * 0.1 ** ((t >= ep) + (t >= 0.6 * n)),
    ),
    ({"type": "exp", "gamma": 0.9}, lambda t, n, ep: B * 0.9**t),
    ({"type": "poly", "power": 2, "min_lr": M}, lambda t, n, ep: M + (B - M) * (1 - t / n) ** 2),
    ({"type": "inv", "gamma": 0.3, "power": 2}, lambda t, n, ep: B * (1 + 0.3 * t) ** -2),
    (
        {"type": "Cosine", "min_lr": M},
        lambda t, n, ep: M + (B - M) * (1 + math.cos(math.pi * t / n)) / 2,
    ),
    ({"type": "linear", "min_lr": M}, lambda t, n, ep: M + (B - M) * (1 - t / n)),
    ({"type": "wsd", "decay": "40%"}, lambda t, n, ep: B * min(1, (n - t) / (0.4 * n))),
    ({"type": "StepLR", "step_size": "2ep"}, lambda t, n, ep: B * 0.1 ** (t // (2 * ep))),
]


@pytest.mark.parametrize(("options", "formula"), FORMULAS)
def test_each_schedule_follows_its_formula_by_step_and_by_epoch(options, formula):
    assert rates(build(**options)[1]) == pytest.approx([formula(t, T, 4) for t in range(T)])
    by_epoch = rates(build(by_epoch=True, **options)[1])
    assert by_epoch == pytest.approx([formula(t // 4, 5, 1) for t in range(T)])


@pytest.mark.parametrize(
    ("shape", "formula"),
    [
        ("constant", lambda x: 0.2),
        ("linear", lambda x: 0.2 + 0.8 * x),
        ("exp", lambda x: 0.2 ** (1 - x)),
    ],
)
def test_warmup_multiplies_the_scheduled_rate(shape, formula):
    _, scheduler = build(type="exp", gamma=0.9, warmup="2ep", warmup_type=shape, warmup_factor=0.2)
    assert rates(scheduler) == pytest.approx(
        [B * 0.9**i * (formula(i / 8) if i < 8 else 1) for i in range(T)]
    )


def test_a_torch_scheduler_by_name_equals_torchs_and_resumes():
    plain = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=B, momentum=0.9)
    theirs = torch.optim.lr_scheduler.OneCycleLR(plain, max_lr=1.0, total_steps=T)
    optimizer, ours = build(type="onecyclelr", max_lr=1.0)
    for step in range(T):
        if step == 11:
            state, (optimizer, ours) = ours.state_dict(), build(type="onecyclelr", max_lr=1.0)
            ours.load_state_dict(state)
        for key in ("lr", "momentum"):
            assert optimizer.param_groups[0][key] == pytest.approx(plain.param_groups[0][key])
        plain.step(), theirs.step(), ours.step()


def test_one_cycle_peaks_at_the_optimizers_rate():
    optimizer, scheduler = build(type="OneCycleLR")
    rates = []
    for _ in range(T):
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    assert rates[0] == pytest.approx(B / 25) and max(rates) == pytest.approx(B, rel=0.02)


def test_set_lr_and_scale_lr_survive_the_schedule_and_a_resume():
    optimizer, scheduler = build(type="exp", gamma=0.5)
    scheduler.step()
    tl.set_lr(optimizer, 0.08)
    assert rates(scheduler, 2) == pytest.approx([0.08, 0.04])
    tl.scale_lr(optimizer, 10)
    tl.save_state("state", {"optimizer": optimizer, "scheduler": scheduler})
    optimizer, scheduler = build(type="exp", gamma=0.5)
    tl.load_state("state", {"scheduler": scheduler, "optimizer": optimizer})
    assert rates(scheduler, 2) == pytest.approx([0.2, 0.1])


def test_set_lr_works_with_no_schedule_even_from_zero():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.1)
    tl.set_lr(optimizer, 0)
    tl.set_lr(optimizer, 0.3)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.3)


def follow(values, goal="min"):
    _, scheduler = build(type="plateau", factor=0.5, patience=1, min_lr=0.07)
    return [scheduler.observe(value, goal=goal) or rates(scheduler, 1)[0] for value in values]


def test_plateau_equals_torchs():
    values = [5, 4, 4, 4, 3, 3, 3, 3, 3, 3, 3]
    plain = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=B)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(plain, factor=0.5, patience=1, min_lr=0.07)
    expected = [theirs.step(value) or plain.param_groups[0]["lr"] for value in values]
    assert follow(values) == follow([-v for v in values], "max") == pytest.approx(expected)


def falling_on_one_rank():
    return follow([5, 4, 3, 3, 3] if tl.build_accelerator().process_index else [5] * 5)


def test_plateau_gives_one_rate_on_all_processes():
    assert on_processes(2, falling_on_one_rank) == [[B, B, B, B, B / 2]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "cosin"}, "Did you mean 'cosine'"),
        ({"type": "cosine", "warmpu": 5}, "Did you mean 'warmup'"),
        ({"type": "cosine", "min_lr": 1}, "min_lr must lie between"),
        ({"type": "exp"}, "'scheduler.gamma' is required"),
        ({"type": "step"}, "step_size"),
        ({"type": "step", "step_size": 3, "by_epoch": True}, "write 3ep"),
        ({"type": "constant", "warmup": "5min"}, "cannot be counted in steps"),
        ({"type": "StepLR", "stepsize": 3}, "Did you mean 'step_size'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(tl.UserError, match=message):
        build(**options)


def test_scale_lr_and_set_lr_start_from_the_rate_that_a_torch_scheduler_has_left():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler, group = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1), optimizer.param_groups[0]
    tl.scale_lr(optimizer, 0.5)
    for _ in range(2):
        optimizer.step()
        scheduler.step()
    tl.scale_lr(optimizer, 0.5)
    assert group["lr"] == pytest.approx(0.0025)
    scheduler.step()
    tl.set_lr(optimizer, 0.3)
    tl.scale_lr(optimizer, 2)
    assert group["lr"] == pytest.approx(0.6)


@pytest.mark.parametrize("gamma", [1.0, 0.5])
def test_a_rate_that_is_written_by_hand_lasts_as_under_torchs_scheduler_and_across_a_save(gamma):
    plain = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=B)
    theirs = torch.optim.lr_scheduler.ExponentialLR(plain, gamma)
    optimizer, ours = build(type="exp", gamma=gamma)
    for step in range(8):
        if step in (1, 4, 5):
            plain.param_groups[0]["lr"] *= 0.3
            optimizer.param_groups[0]["lr"] *= 0.3
        if step == 4:
            tl.save_state("state", {"optimizer": optimizer, "scheduler": ours})
            optimizer, ours = build(type="exp", gamma=gamma)
            tl.load_state("state", {"optimizer": optimizer, "scheduler": ours})
        assert optimizer.param_groups[0]["lr"] == pytest.approx(plain.param_groups[0]["lr"])
        plain.step(), theirs.step(), ours.step()


def test_groups_keep_the_ratio_that_was_written_by_hand_also_from_a_rate_of_0():
    groups = [{"params": torch.zeros(1), "lr": lr} for lr in (1.0, 1.0, 0.0)]
    optimizer = torch.optim.SGD(groups)
    scheduler = tl.build_scheduler(optimizer, type="constant", total_steps=9)
    optimizer.param_groups[1]["lr"], optimizer.param_groups[2]["lr"] = 0.5, 0.25
    scheduler.step()
    tl.set_lr(optimizer, 2.0)
    scheduler.step()
    assert scheduler.get_last_lr() == [2.0, 1.0, 0.5]


def start(total_steps, **options):
    optimizer = torch.optim.SGD([torch.zeros(1)], B, momentum=0.9)
    scheduler = tl.build_scheduler(optimizer, total_steps=total_steps, steps_per_epoch=7, **options)
    scheduler.step()


@pytest.mark.parametrize(
    ("total_steps", "options"),
    [
        (70, {"type": "StepLR", "step_size": 3}),
        (70, {"type": "step", "step_size": 3, "warmup": 5, "warmup_factor": 0}),
        (70, {"type": "exp", "gamma": 0.6}),  # 0.6 ** 34 is 3e-8.
        (70, {"type": "PolynomialLR", "total_iters": 10}),
        (70, {"type": "MultiStepLR", "milestones": [3, 5, 7, 9], "gamma": 0.01}),
        (10**12, {"type": "ExponentialLR", "gamma": 1 - 1e-10}),  # exp(-50) in the middle.
    ],
)
def test_a_schedule_that_dies_in_the_first_half_stops_the_first_step(total_steps, options):
    with pytest.raises(tl.UserError, match="by_epoch.*3ep"):
        start(total_steps, **options)


@pytest.mark.parametrize("total_steps", [1, 2, 3, 4, 7, 70, 10**12])
@pytest.mark.parametrize(
    "options",
    [
        {"type": "cosine", "warmup": "60%", "warmup_factor": 0},
        {"type": "linear"},
        {"type": "plateau"},
        {"type": "exp", "gamma": 1.1},
        {"type": "CosineAnnealingLR", "T_max": 1},
        {"type": "CosineAnnealingLR", "T_max": 3},
        {"type": "CosineAnnealingWarmRestarts", "T_0": "50%"},
        {"type": "CyclicLR", "base_lr": 0, "max_lr": 1, "step_size_up": 1},
    ],
)
def test_a_schedule_that_starts_at_0_or_rises_again_is_accepted(total_steps, options):
    start(total_steps, **options)


def test_a_schedule_that_dies_in_the_second_half_is_accepted():
    start(70, type="exp", gamma=0.7)  # 0.7 ** 34 is 5e-6.


def test_a_run_with_a_dying_schedule_resumes():
    _, scheduler = build(type="exp", gamma=0.1)
    scheduler.load_state_dict({"step": 2, "multiplier": 1.0, "best": None, "stale": 0})
    assert rates(scheduler, 2) == pytest.approx([B / 100, B / 1000])
