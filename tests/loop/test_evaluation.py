import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import trainlib as tl
from tests.support import assert_equal, on_processes
from trainlib.loop.joint_loss import JointLoss


def accuracy(model, batch):
    return {"loss": model(batch[0]).mean(), "accuracy": batch[1].float().mean()}


def five_samples(ordinary, per_process):
    accelerator = tl.build_accelerator()
    model = nn.BatchNorm1d(1, eps=1e-12)
    dataset = TensorDataset(torch.arange(5.0)[:, None], torch.tensor([0, 1, 1, 1, 1]))
    if ordinary:
        loader = accelerator.prepare(DataLoader(dataset, batch_size=per_process))
    else:
        loader = tl.build_loader(dataset, accelerator, batch_size=per_process * 2)
    prepared = tl.prepare_model(model, accuracy, accelerator)
    model.running_mean.fill_(accelerator.process_index)  # Process 0's statistics count.
    outputs = tl.predict(model, loader, accelerator, predict_fn=lambda m, b: m(b[0])[:, 0])
    return tl.evaluate(prepared, loader, accelerator), outputs["output"].tolist()


@pytest.mark.parametrize("ordinary", [False, True])
@pytest.mark.parametrize("per_process", [2, 4])
def test_five_samples_on_two_processes_count_once_each(ordinary, per_process):
    for metrics, outputs in on_processes(2, five_samples, ordinary, per_process):
        assert metrics == pytest.approx({"loss": 2.0, "accuracy": 0.8})
        assert outputs == pytest.approx([0, 1, 2, 3, 4])


def time_first(steps, samples):
    """The losses and the predictions of batches of shape (time, samples), 4 on each process."""
    accelerator = tl.build_accelerator()
    rows = torch.arange(20.0)[:, None].expand(20, steps)
    loader = DataLoader(rows, 4, sampler=range(samples), collate_fn=lambda r: torch.stack(r, 1))
    loader, model = accelerator.prepare(loader), nn.Identity()
    metrics = tl.evaluate(model, loader, accelerator, compute_loss=lambda m, b: b.sum(0).mean())
    outputs = tl.predict(model, loader, accelerator, predict_fn=lambda m, b: b.sum(0))
    return metrics["loss"], outputs["output"].tolist()


def each_time_first():
    return {(steps, n): time_first(steps, n) for steps in (20, 4, 3) for n in (10, 14)}


@pytest.mark.parametrize("processes", [1, 2])
def test_a_dataloaders_batch_may_have_time_first(processes):
    for results in on_processes(processes, each_time_first):
        for (steps, samples), (loss, sums) in results.items():
            assert sums == [steps * number for number in range(samples)]
            assert loss == pytest.approx(steps * (samples - 1) / 2)


def with_samples_left_out(joint):
    accelerator = tl.build_accelerator()
    rows = [None if i in (1, 4, 5, 6, 7, 12) else float(i) for i in range(13)]
    loader = tl.build_loader(
        rows,
        accelerator,
        batch_size=4,
        micro_batch_size=2,
        collate_fn=lambda rows: default_collate([row for row in rows if row is not None]),
    )
    loss = JointLoss(lambda m, b: {"x": b}, lambda m, f: f["x"].mean()) if joint else lambda m, b: b
    metrics = tl.evaluate(nn.Identity(), loader, accelerator, compute_loss=loss)
    return metrics["loss"], tl.predict(nn.Identity(), loader, accelerator)["output"].tolist()


@pytest.mark.parametrize(("processes", "joint"), [(1, False), (2, False), (2, True)])
def test_samples_that_the_collate_function_leaves_out_do_not_count(processes, joint):
    for loss, outputs in on_processes(processes, with_samples_left_out, joint):
        assert outputs == [0, 2, 3, 8, 9, 10, 11] and loss == pytest.approx(43 / 7)


def test_modes_and_generators_are_left_as_they_were(accelerator):
    model = nn.Sequential(nn.BatchNorm1d(1).eval(), nn.Dropout())
    loader = tl.build_loader(TensorDataset(torch.ones(4, 1)), accelerator, batch_size=2)

    def noisy(model, batch):
        assert not model[1].training and not torch.is_grad_enabled()
        return torch.rand(())

    state = torch.get_rng_state()
    first = tl.evaluate(model, loader, accelerator, compute_loss=noisy)
    assert_equal(torch.get_rng_state(), state)
    assert [module.training for module in model.modules()] == [True, False, True]
    torch.rand(3)
    assert tl.evaluate(model, loader, accelerator, compute_loss=noisy) == first


def test_means_are_over_items_and_an_empty_batch_is_absent(accelerator):
    batches = [torch.full((n,), value) for n, value in ((3, 1.0), (0, 0.0), (1, 5.0))]
    metrics = tl.evaluate(
        nn.Identity(), batches, accelerator, compute_loss=lambda m, b: b.mean(), count_items=len
    )
    assert metrics == {"loss": 2.0}


def test_compute_metrics_sees_the_means_and_all_outputs(accelerator):
    loader = tl.build_loader(list(range(5)), accelerator, batch_size=2)

    def predict_fn(model, batch):
        return {
            "name": [f"#{i}" for i in batch],
            "ragged": torch.ones(len(batch), int(batch[0]) + 1),
        }

    def compute_metrics(means, outputs):
        assert outputs["name"] == ["#0", "#1", "#2", "#3", "#4"]
        return {
            "twice": 2 * means["loss"],
            "cells": torch.tensor([sum(map(len, outputs["ragged"]))]),
        }

    functions = {"predict_fn": predict_fn, "compute_metrics": compute_metrics}
    metrics = tl.evaluate(
        nn.Identity(), loader, accelerator, compute_loss=lambda m, b: b.float(), **functions
    )
    assert metrics == {"loss": 2.0, "twice": 4.0, "cells": 13.0}


def test_an_output_that_is_not_per_sample_is_named(accelerator):
    with pytest.raises(tl.UserError, match="'mean' must have an entry for each of 3"):
        tl.predict(
            nn.Identity(), [torch.ones(3)], accelerator, predict_fn=lambda m, b: {"mean": b.mean()}
        )


def test_what_the_loss_does_to_its_batch_reaches_neither_predict_nor_the_count(accelerator):
    metrics = tl.evaluate(
        nn.Identity(),
        [{"x": torch.ones(2)}],
        accelerator,
        compute_loss=lambda m, b: b.pop("x").mul_(3),
        count_items=lambda b: len(b["x"]),
        predict_fn=lambda m, b: b,
        compute_metrics=lambda means, outputs: {"x": outputs["x"].mean()},
    )
    assert metrics == {"loss": 3, "x": 1}


def test_a_predict_that_takes_outputs_gets_the_losses_and_needs_no_forward_pass(accelerator):
    model, passes = nn.Identity(), []
    model.register_forward_hook(lambda *_: passes.append(1))
    hooks = tl.Hooks()
    hooks.on("eval_step:after")(lambda outputs: outputs.pop("twice").zero_())

    def predict_fn(model, batch, outputs=None):
        return {"twice": 2 * model(batch) if outputs is None else outputs["twice"]}

    batches = [torch.tensor([1.0, 2.0]), torch.tensor([3.0])]
    metrics = tl.evaluate(
        model,
        batches,
        accelerator,
        compute_loss=lambda m, b: {"twice": 2 * m(b)},
        predict_fn=predict_fn,
        compute_metrics=lambda means, outputs: {"sum": outputs["twice"].sum()},
        hooks=hooks,
    )
    assert metrics == {"sum": 12} and len(passes) == 2
    alone = tl.predict(model, batches, accelerator, predict_fn=predict_fn)
    assert alone["twice"].tolist() == [2, 4, 6]


def test_a_column_with_tolist_becomes_a_list(accelerator):
    class Letters:
        def __init__(self, ids):
            self.ids = ids

        def __len__(self):
            return len(self.ids)

        def tolist(self):
            return ["abc"[number] for number in self.ids.tolist()]

    batches = [torch.tensor([2, 0]), torch.tensor([1])]
    outputs = tl.predict(nn.Identity(), batches, accelerator, predict_fn=lambda m, b: Letters(b))
    assert outputs == {"output": ["c", "a", "b"]}
