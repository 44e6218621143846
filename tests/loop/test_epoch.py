import math

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import trainlib as tl


def run(accelerator, values, batch_size=2, model=None, compute_loss=None, **options):
    """An epoch whose loss is the mean of each batch of the values."""
    model = model or nn.Linear(1, 1)
    loader = tl.build_loader(
        TensorDataset(torch.tensor(values)), accelerator, batch_size=batch_size, shuffle=False
    )
    compute_loss = compute_loss or (lambda m, b: b[0].mean() + 0 * next(m.parameters()).sum())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return tl.train_one_epoch(
        model, loader, optimizer, accelerator, compute_loss=compute_loss, **options
    )


def test_the_epoch_mean_is_weighted_by_samples(accelerator):
    assert run(accelerator, [1.0, 1.0, 4.0])["loss"] == 2.0


def test_events_come_in_order_and_jobs_after_them(accelerator):
    hooks, seen = tl.Hooks(), []
    for stage in ("epoch", "step", "forward", "backward"):
        for event in (f"{stage}:before", f"{stage}:after"):
            hooks.on(event)(lambda event=event: seen.append(event))
    hooks.every("1ep")(lambda: seen.append("job"))
    run(accelerator, [1.0] * 4, hooks=hooks)
    step = [
        "step:before",
        "forward:before",
        "forward:after",
        "backward:before",
        "backward:after",
        "step:after",
    ]
    assert seen == ["epoch:before", *step, *step, "epoch:after", "job"]


def test_hooks_get_what_they_name(accelerator):
    class Model(nn.Linear):
        seen = ()

        def on_forward_after(self, batch, loss, monitors, progress):
            self.seen += ((batch[0].tolist(), loss.item(), monitors, progress.step),)

    model, hooks = Model(1, 1), tl.Hooks()
    hooks.register(model)
    run(accelerator, [1.0, 3.0, 5.0], model=model, hooks=hooks)
    assert model.seen == (([1.0, 3.0], 2.0, {}, 0), ([5.0], 5.0, {}, 1))


def test_unknown_events_and_parameters_are_errors():
    class Misspelt:
        def on_step_befor(self): ...

    with pytest.raises(tl.UserError, match="Did you mean 'step:after'"):
        tl.Hooks().on("step:aftr")
    with pytest.raises(tl.UserError, match="Did you mean 'on_step_before'"):
        tl.Hooks().register(Misspelt())
    with pytest.raises(tl.UserError, match="cannot be given 'loss'"):
        tl.Hooks().on("epoch:before")(lambda loss: None)


@pytest.mark.parametrize(
    ("interval", "steps"),
    [
        (4, [4, 8, 12, 15]),
        ("2ep", [10, 15]),
        ("0.5ep", [3, 5, 8, 10, 13, 15]),
        ("40%", [6, 12, 15]),
        (None, [15]),
        ("1h", [15]),
        ("0.000001s", list(range(1, 16))),
    ],
)
def test_jobs_run_at_their_interval_and_at_the_end(accelerator, interval, steps):
    progress, hooks, seen = tl.Progress(5, epochs=3), tl.Hooks(), []
    hooks.every(interval)(lambda: seen.append(progress.step))
    while not progress.done:
        run(accelerator, [1.0] * 10, progress=progress, hooks=hooks)
    assert seen == steps


@pytest.mark.parametrize("interval", ["2 epochs", "1.5", -1, "", True, 0])
def test_a_bad_interval_is_refused(interval):
    with pytest.raises(tl.UserError, match="interval"):
        tl.Hooks().every(interval)


def test_a_frozen_norm_stays_frozen_and_a_loaded_model_starts_training(accelerator):
    frozen, loaded = nn.Sequential(nn.BatchNorm1d(1).eval()), nn.Linear(1, 1).eval()
    run(accelerator, [1.0], model=frozen)
    run(accelerator, [1.0], model=loaded)
    assert not frozen[0].training and loaded.training


def test_the_first_bad_step_and_its_term_are_named(accelerator):
    def compute_loss(model, batch):
        return tl.sum_losses({"fine": model.weight, "depth": batch[0]})

    with pytest.raises(tl.RunError, match=r"Step 2: the loss is inf \(depth = inf\)"):
        run(accelerator, [1.0, math.inf, math.nan], 1, compute_loss=compute_loss)


def test_a_bad_gradient_under_a_finite_loss_stops_the_run(accelerator):
    with pytest.raises(tl.RunError, match="Step 1: the gradient is not finite"):
        run(accelerator, [0.0], compute_loss=lambda m, b: (m.weight * b[0]).sqrt().sum())


def test_a_nan_monitor_is_no_fault(accelerator):
    means = run(accelerator, [1.0], compute_loss=lambda m, b: {"loss": m.weight, "f1": math.nan})
    assert math.isnan(means["f1"])


def test_skipping_leaves_bad_steps_out_and_gives_up_after_a_streak(accelerator):
    assert run(accelerator, [1.0, *[math.nan] * 24, 3.0], 1, skip_nonfinite=True)["loss"] == 2.0
    with pytest.raises(tl.RunError, match="all 25 updates since step 2"):
        run(accelerator, [1.0, *[math.nan] * 25], 1, skip_nonfinite=True)


def test_a_second_precision_in_one_process_asks_for_a_restart(accelerator):
    with pytest.raises(tl.UserError, match="restart Python"):
        tl.build_accelerator(precision="bf16")


def test_training_past_the_end_says_so(accelerator, caplog):
    model, progress = torch.nn.Linear(1, 1), tl.Progress(1, epochs=1)
    given = model, [torch.ones(2, 1)], tl.build_optimizer(model, type="SGD", lr=0.1), accelerator
    options = {"progress": progress, "compute_loss": lambda model, x: model(x).mean()}
    tl.train_one_epoch(*given, **options)
    tl.train_one_epoch(*given, **options)
    assert "Nothing to train: progress ended at step 1" in caplog.text
