"""The helpers in a custom script, beside the usual idioms of torch and Accelerate."""

import copy
import math

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

import trainlib as tl
from tests.support import assert_equal, on_processes

X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, X.sum(1, keepdim=True))


def regression(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def build(lr=0.01):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    return model, torch.optim.SGD(model.parameters(), lr)


def epoch(accelerator, compute_loss=regression, **options):
    model, optimizer = build()
    loader = DataLoader(DATA, 8)
    return tl.train_one_epoch(
        model, loader, optimizer, accelerator, compute_loss=compute_loss, **options
    )


def accelerates_idiom(model, batch, optimizer, accelerator, **_):
    optimizer.zero_grad()
    loss = regression(model, batch.micro_batches[0].data)
    accelerator.backward(loss)
    optimizer.step()
    return {"loss": loss}


def torchs_idiom(model, batch, optimizer, accelerator, **_):
    optimizer.zero_grad()
    accelerator.scaler.scale(regression(model, batch.micro_batches[0].data)).backward()
    accelerator.scaler.step(optimizer)
    accelerator.scaler.update()
    return {}


def without_scaling(model, batch, optimizer, accelerator, **_):
    optimizer.zero_grad()
    regression(model, batch.micro_batches[0].data).backward()
    optimizer.step()
    return {}


def test_in_fp16_a_step_with_scaled_gradients_is_stopped_before_it_moves_a_weight(
    scaling_accelerator,
):
    model, optimizer = build()
    with pytest.raises(tl.UserError, match="scaled gradients.*accelerator.prepare"):
        tl.train_one_epoch(
            model, [DATA[:8]], optimizer, scaling_accelerator, step_fn=accelerates_idiom
        )
    assert_equal(model.weight, build()[0].weight)


def test_in_fp16_an_optimizer_that_the_loop_was_not_given_is_stopped_too(scaling_accelerator):
    model, optimizer = build()

    def step_fn(model, batch, _, accelerator, **options):
        return accelerates_idiom(model, batch, optimizer, accelerator)

    with pytest.raises(tl.UserError, match="scaled gradients"):
        tl.train_one_epoch(model, [DATA[:8]], None, scaling_accelerator, step_fn=step_fn)


def test_in_fp16_nested_loops_leave_the_scaler_as_it_was(scaling_accelerator):
    attributes = set(vars(scaling_accelerator.scaler))
    hooks = tl.Hooks()
    hooks.every(4)(lambda: epoch(scaling_accelerator))
    epoch(scaling_accelerator, hooks=hooks)
    assert set(vars(scaling_accelerator.scaler)) == attributes


@pytest.mark.parametrize("step_fn", [accelerates_idiom, torchs_idiom, without_scaling])
def test_in_fp16_a_valid_custom_step_gives_the_update_of_train_step(scaling_accelerator, step_fn):
    (model, optimizer), (ours, our_optimizer) = build(), build()
    if step_fn is accelerates_idiom:
        optimizer = scaling_accelerator.prepare(optimizer)
    loader = DataLoader(DATA, 8)
    tl.train_one_epoch(model, loader, optimizer, scaling_accelerator, step_fn=step_fn)
    tl.train_one_epoch(ours, loader, our_optimizer, scaling_accelerator, compute_loss=regression)
    assert_equal(model.weight, ours.weight)


def test_in_fp16_a_hook_may_train_something_else_unscaled(scaling_accelerator):
    (probe, optimizer), hooks = build(), tl.Hooks()

    @hooks.on("backward:after")
    def train_the_probe(batch):
        regression(probe, batch).backward()
        optimizer.step()

    epoch(scaling_accelerator, hooks=hooks)
    assert not torch.equal(probe.weight, build()[0].weight)


def test_accelerates_accumulation_is_refused_and_ours_is_named():
    with pytest.raises(tl.UserError, match="gradient_accumulation_steps.*micro_batch_size"):
        epoch(Accelerator(gradient_accumulation_steps=4))


@pytest.mark.parametrize("is_ours", [True, False])
def test_without_progress_the_jobs_keep_counting_from_call_to_call(accelerator, is_ours):
    hooks, (model, optimizer) = tl.Hooks(), build()
    seen = {10: [], 8: [], "2ep": [], None: []}
    for interval, steps in seen.items():
        job = hooks.every(interval, at_start=interval is None)
        job(lambda progress, steps=steps: steps.append(progress.step))
    loader = tl.build_loader(DATA, accelerator, batch_size=8) if is_ours else DataLoader(DATA, 8)
    for _ in range(5):
        tl.train_one_epoch(
            model, loader, optimizer, accelerator, compute_loss=regression, hooks=hooks
        )
    assert seen == {10: [10, 20, 30, 40], 8: [8, 16, 24, 32, 40], "2ep": [16, 32], None: [0]}


RESERVED_NAMES = ["items", "skipped", "grad_norm"]


def with_monitor(name, factor=1):
    return lambda model, batch: {"loss": factor * regression(model, batch), name: 0.25}


@pytest.mark.parametrize("name", RESERVED_NAMES)
def test_a_monitor_with_a_reserved_name_is_logged(accelerator, name):
    progress = tl.Progress()
    means, usual = epoch(accelerator, with_monitor(name), progress=progress), epoch(accelerator)
    assert means[name] == progress.meters.read_recent()[f"train/{name}"] == 0.25
    assert means["step/grad_norm" if name == "grad_norm" else "grad_norm"] == usual["grad_norm"]


@pytest.mark.parametrize("name", RESERVED_NAMES)
def test_a_monitor_with_a_reserved_name_hides_no_nan(accelerator, name):
    with pytest.raises(tl.RunError, match="Step 1: the loss is nan"):
        epoch(accelerator, with_monitor(name, factor=math.nan))


def test_a_monitor_that_is_a_parameter_or_a_buffer_is_logged_as_it_was_seen(accelerator):
    model = nn.Module()
    model.t, model.calls = nn.Parameter(torch.zeros(())), nn.Buffer(torch.zeros(()))

    def compute_loss(model, batch):
        return {"loss": 1 * model.t, "t": model.t, "calls": model.calls.add_(1)}

    optimizer, batches = torch.optim.SGD(model.parameters(), 1.0), [X] * 4
    means = tl.train_one_epoch(model, batches, optimizer, accelerator, compute_loss=compute_loss)
    assert (means["loss"], means["t"], means["calls"]) == (-1.5, -1.5, 2.5)
    assert tl.evaluate(model, batches, accelerator, compute_loss=compute_loss)["calls"] == 6.5

    def step_fn(model, *_, **__):
        return {"calls": model.calls.add_(1)}

    model.calls.zero_()
    assert tl.train_one_epoch(model, batches, None, accelerator, step_fn=step_fn) == {"calls": 2.5}


def test_torchs_plateau_scheduler_follows_each_epochs_mean_loss(accelerator):
    model, optimizer = build(lr=1.0)
    scheduler, rates = ReduceLROnPlateau(optimizer, factor=0.5, patience=0), []
    for level in (3.0, 2.0, 2.5, 1.0, 1.5):
        tl.train_one_epoch(
            model,
            [torch.tensor([level + 1]), torch.tensor([level - 1])],
            optimizer,
            accelerator,
            compute_loss=lambda model, batch: batch + 0 * model.bias,
            scheduler=scheduler,
        )
        rates.append(optimizer.param_groups[0]["lr"])
    assert rates == [1, 1, 0.5, 0.5, 0.25]
    with pytest.raises(tl.UserError, match="mode must be 'min'"):
        epoch(accelerator, scheduler=ReduceLROnPlateau(optimizer, mode="max"))


def test_build_accelerator_takes_accelerates_name_for_the_precision():
    with pytest.raises(tl.UserError, match="Give one"):
        tl.build_accelerator(precision="fp32", mixed_precision="bf16")
    accelerator = tl.build_accelerator(mixed_precision="bf16", kwargs_handlers=None)
    assert accelerator.mixed_precision == "bf16"


def test_the_rates_of_several_optimizers_are_logged(accelerator):
    model, first = build(lr=0.1)
    second = tl.build_optimizer(model, type="SGD", lr=0.2, paramwise_options={"bias_lr_mult": 2})

    def rates(optimizers):
        progress = tl.Progress()
        options = {"progress": progress, "step_fn": lambda *_, **__: {}}
        tl.train_one_epoch(model, [X], optimizers, accelerator, **options)
        return progress.meters.read_recent()

    listed = {"lr": 0.1, "lr/0": 0.1, "lr/1": 0.2, "lr/1/default": 0.2, "lr/1/bias": 0.4}
    assert rates([first, second]) == listed
    assert rates({"critic": first}) == {"lr": 0.1, "lr/critic": 0.1}


def test_the_parts_of_a_step_out_of_their_order_are_refused(accelerator):
    model, optimizer = build()

    def start():
        step = tl.Step(model, DATA[:8], optimizer, accelerator)
        return step, step.micro_batches()

    step, passes = start()
    accelerator.backward(regression(model, next(passes)))
    with pytest.raises(tl.UserError, match="step's own `backward`"):
        next(passes)
    step, passes = start()
    step.backward(regression(model, data := next(passes)))
    with pytest.raises(tl.UserError, match="once for each micro-batch"):
        step.backward(regression(model, data))
    with pytest.raises(tl.UserError, match="Go through all"):
        step.update()
    with pytest.raises(tl.UserError, match="must return a mapping"):
        epoch(accelerator, step_fn=lambda *_, **__: None)


def through_the_plain_module():
    accelerator, (model, optimizer) = tl.build_accelerator(), build()
    batch = DATA[accelerator.process_index :: 2]
    prepared, options = accelerator.prepare(model), {}
    options["compute_loss"] = lambda ddp, batch: regression(ddp.module, batch)
    tl.train_step(prepared, batch, optimizer, accelerator, **options)
    return model.weight


def test_a_loss_that_goes_past_ddp_is_synced_all_the_same():
    model, optimizer = build()
    before = copy.deepcopy(model.weight)
    regression(model, DATA[:]).backward()
    optimizer.step()
    assert not torch.allclose(model.weight, before)
    torch.testing.assert_close(on_processes(2, through_the_plain_module), [model.weight] * 2)
