import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

import trainlib as tl
from tests.support import assert_equal, on_processes


def regression(model, batch):
    return mse_loss(model(batch[0]), batch[1])


def problem(size=8):
    torch.manual_seed(0)
    return nn.Linear(3, 1), (torch.randn(size, 3), torch.randn(size, 1))


def sgd(model, lr=1.0):
    return torch.optim.SGD(model.parameters(), lr=lr)


def token_loss(model, batch):
    x, mask = batch
    return (model(x).squeeze(-1).square() * mask).sum() / mask.sum()  # NaN with no tokens.


def token_step(counts):
    """The gradient from micro-batches of one sequence each, and that of all tokens at once."""
    accelerator = tl.build_accelerator()
    torch.manual_seed(0)
    model, x = nn.Linear(3, 1), torch.randn(len(counts), 40, 3)
    mask = torch.arange(40) < torch.tensor(counts)[:, None]
    whole = copy.deepcopy(model)
    token_loss(whole, (x, mask)).backward()
    loader = tl.build_loader(
        TensorDataset(x, mask),
        accelerator,
        batch_size=len(counts),
        micro_batch_size=1,
        shuffle=False,
    )
    prepared = tl.prepare_model(model, token_loss, accelerator)
    means = tl.train_one_epoch(
        prepared, loader, sgd(model, 0), accelerator, count_items=lambda b: b[1].sum()
    )
    return (model.weight.grad, means["loss"]), (
        whole.weight.grad,
        token_loss(whole, (x, mask)).item(),
    )


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize("counts", [(3, 40), (0, 7, 0, 20), (5, 0)])
def test_micro_batches_are_weighted_by_their_items(counts, processes):
    for ours, whole in on_processes(processes, token_step, counts):
        torch.testing.assert_close(ours, whole, rtol=1e-5, atol=1e-6)


def test_a_step_with_no_items_changes_nothing(accelerator):
    model, batch = problem()
    before = copy.deepcopy(model.state_dict())
    result = tl.train_step(
        model, batch, sgd(model), accelerator, compute_loss=regression, count_items=lambda b: 0
    )
    assert result == {"items": 0}
    assert_equal(model.state_dict(), before)


@pytest.mark.parametrize("norm_type", [1.0, 2.0, math.inf])
def test_clipping_equals_torchs_and_the_norm_is_reported(accelerator, norm_type):
    model, batch = problem()
    plain = copy.deepcopy(model)
    regression(plain, batch).backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.1, norm_type)
    sgd(plain).step()
    options = {"compute_loss": regression, "clip_grad_norm": 0.1, "clip_norm_type": norm_type}
    result = tl.train_step(model, batch, sgd(model), accelerator, **options)
    assert norm > 0.1
    assert_equal((result["grad_norm"], model.weight), (norm, plain.weight))


def test_hooks_and_clipping_see_unscaled_gradients(scaling_accelerator):
    model, batch = problem()
    plain, hooks = copy.deepcopy(model), tl.Hooks()
    regression(plain, batch).backward()

    @hooks.on("backward:after")
    def drop_the_bias_gradient():
        assert_equal(model.weight.grad, plain.weight.grad)
        model.bias.grad.zero_()

    options = {"compute_loss": regression, "clip_grad_norm": 0.1, "hooks": hooks}
    tl.train_step(model, batch, sgd(model), scaling_accelerator, **options)
    assert_equal(model.bias, plain.bias)
    assert (model.weight - plain.weight).norm().item() == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_an_fp16_overflow_is_skipped_counted_and_still_a_step(scaling_accelerator, fused, caplog):
    model, batch = problem()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    progress, hooks, seen = tl.Progress(), tl.Hooks(), []
    hooks.on("step:after")(lambda: seen.append(model.weight.clone()))

    def in_half(model, batch):  # The gradient 100 * 1024 is more than fp16 holds; 100 * 512 is not.
        return 100 * model(batch[0]).mean().half().float()

    options = {"compute_loss": in_half, "progress": progress, "hooks": hooks}
    start = model.weight.clone()
    tl.train_one_epoch(model, [batch] * 3, optimizer, scaling_accelerator, **options)
    assert torch.equal(seen[0], start) and not torch.equal(seen[1], start)
    assert progress.step == 3 and scaling_accelerator.scaler.get_scale() == 512
    row = progress.meters.read_recent()
    assert row["train/skipped"] == 1 and math.isfinite(row["train/grad_norm"])
    assert "Step 1: update skipped" in caplog.text


def test_a_nan_loss_is_no_fp16_overflow(scaling_accelerator):
    model, (x, y) = problem()
    with pytest.raises(tl.RunError, match="Step 1: the loss is nan"):
        tl.train_one_epoch(
            model, [(x, y * math.nan)], sgd(model), scaling_accelerator, compute_loss=regression
        )


def test_bf16_runs_the_forward_pass_in_bf16():
    accelerator, (model, batch), dtypes = tl.build_accelerator(precision="bf16"), problem(), []
    model.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    tl.train_step(model, batch, sgd(model), accelerator, compute_loss=regression)
    tl.evaluate(model, [batch], accelerator, compute_loss=regression)
    assert dtypes == [torch.bfloat16] * 2 and model.weight.dtype == torch.float32


def test_monitors_are_logged_but_not_optimised_and_per_sample_losses_are_averaged(accelerator):
    model, batch = problem()
    plain, hooks, seen = copy.deepcopy(model), tl.Hooks(), {}
    hooks.on("forward:after")(lambda outputs: seen.update(outputs))

    def compute_loss(model, batch):
        output = model(batch[0])
        return {"loss": (output - batch[1]) ** 2, "size": output.sum(), "n": 3, "output": output}

    result = tl.train_step(
        model, batch, sgd(model), accelerator, compute_loss=compute_loss, hooks=hooks
    )
    regression(plain, batch).backward()
    torch.testing.assert_close(model.weight.grad, plain.weight.grad)
    assert set(result) == {"loss", "size", "n", "items", "grad_norm"}
    assert_equal(seen, {"output": plain(batch[0])})


def test_a_loss_with_no_gradient_stops_unless_it_is_0(accelerator):
    model, batch = problem()
    optimizer, before = torch.optim.AdamW(model.parameters(), weight_decay=1), model.weight.clone()

    def step(optimizer, compute_loss):
        tl.train_step(model, batch, optimizer, accelerator, compute_loss=compute_loss)

    with pytest.raises(tl.UserError, match="detached"):
        step(optimizer, lambda model, batch: torch.ones(()))
    with pytest.raises(tl.UserError, match="another model"):
        step(torch.optim.SGD(problem()[0].parameters()), regression)
    step(optimizer, lambda model, batch: torch.zeros(()))
    step(optimizer, lambda model, batch: torch.zeros((), requires_grad=True))
    assert_equal(model.weight, before)


def gradient_on_some(ranks):
    accelerator, (model, batch) = tl.build_accelerator(), problem()

    def compute_loss(model, batch):
        idle = torch.zeros((), requires_grad=not ranks)  # Detached on all, it would be refused.
        return regression(model, batch) if accelerator.process_index in ranks else idle

    prepared = tl.prepare_model(model, compute_loss, accelerator)
    for _ in range(2):
        tl.train_step(prepared, batch, sgd(model, 0), accelerator)
    return model.weight.grad


def test_a_loss_with_no_gradient_on_some_processes_does_not_hang():
    model, batch = problem()
    regression(model, batch).backward()
    torch.testing.assert_close(on_processes(2, gradient_on_some, [0]), [model.weight.grad / 2] * 2)
    assert on_processes(2, gradient_on_some, []) == [None, None]


def step_unprepared():
    accelerator, (model, batch) = tl.build_accelerator(), problem()
    with pytest.raises(tl.UserError) as caught:
        tl.train_step(model, batch, sgd(model), accelerator, compute_loss=regression)
    return str(caught.value)


def test_an_unprepared_model_is_refused_on_several_processes():
    assert "must be prepared" in on_processes(2, step_unprepared)[0]


def test_lbfgs_gets_its_closure(accelerator):
    model, (x, y) = problem()
    optimizer = tl.build_optimizer(model, type="lbfgs", lr=1)
    tl.train_step(model, (x, y), optimizer, accelerator, compute_loss=regression)
    solution = torch.linalg.lstsq(torch.cat([x, torch.ones(8, 1)], 1), y).solution
    torch.testing.assert_close(model.weight[0], solution[:3, 0], atol=1e-3, rtol=0)


def test_sparse_gradients_train(accelerator):
    model = nn.Embedding(5, 2, sparse=True)
    before, optimizer = model.weight.clone(), tl.build_optimizer(model, type="SparseAdam", lr=0.1)
    result = tl.train_step(
        model, torch.tensor([1, 1]), optimizer, accelerator, compute_loss=lambda m, b: m(b).sum()
    )
    assert result["grad_norm"].item() == pytest.approx(8**0.5)
    assert (model.weight != before).any(1).tolist() == [False, True, False, False, False]


def test_two_calls_in_one_step_draw_different_noise(accelerator):
    model, batch = problem()
    drawn = []

    def noisy(model, batch):
        drawn.append(torch.rand(()).item())
        return regression(model, batch)

    def twice(*arguments, **options):
        tl.train_step(*arguments, **options)
        return tl.train_step(*arguments, **options)

    for _ in range(2):
        loader = tl.build_loader(TensorDataset(*batch), accelerator, batch_size=4)
        tl.train_one_epoch(
            model, loader, sgd(model, 0.1), accelerator, step_fn=twice, compute_loss=noisy
        )
    assert len(set(drawn[:4])) == 4 and drawn[:4] == drawn[4:]


def with_everything_prepared(per_process):
    accelerator, (model, batch) = tl.build_accelerator(), problem(11)
    optimizer = sgd(model, 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = DataLoader(TensorDataset(*batch), batch_size=per_process)
    prepared, loader, optimizer, scheduler = accelerator.prepare(
        model, loader, optimizer, scheduler
    )
    tl.train_one_epoch(
        prepared, loader, optimizer, accelerator, compute_loss=regression, scheduler=scheduler
    )
    return model.weight


@pytest.mark.parametrize("processes", [1, 2])
def test_ordinary_prepared_objects_give_the_plain_loops_result(processes):
    model, (x, y) = problem(11)
    for step, part in enumerate(torch.arange(11).split(4)):
        model.zero_grad()
        regression(model, (x[part], y[part])).backward()
        sgd(model, 0.1 * 0.5**step).step()
    for weight in on_processes(processes, with_everything_prepared, 4 // processes):
        torch.testing.assert_close(weight, model.weight)
