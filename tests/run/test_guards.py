"""Stops for what would otherwise go wrong in silence."""

import re

import pytest

import trainlib as tl
from tests.plain import write
from tests.support import column, summary, train, train_forked


def warnings_of(capsys, code, *options):
    train("run", write(code), *options)
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("warning")]


@pytest.mark.slow
def test_weights_that_drift_apart_stop_the_run_before_they_are_saved():
    code = """
def on_backward_after(model, accelerator, progress):
    if progress.step == 5:
        model[0].weight.data[3, 3] += 1e-3 * accelerator.process_index
"""
    statuses, output = train_forked("run", write(code), processes=2, succeeds=False)
    assert 0 not in statuses and "drifted apart: 0.weight." in output
    assert summary("run")["status"] == "failed"
    assert (
        train_forked("run", write(""), "--resume latest", processes=2)[1].count(
            "Resuming at step 5"
        )
        == 1
    )


def test_a_gradient_that_no_optimizer_takes_is_named_once(capsys):
    code = "def build_optimizers(model): return {'head': torch.optim.SGD(model[2].parameters())}"
    (warning,) = warnings_of(capsys, code)
    assert "no optimizer holds them, so they do not train: 0.weight, 0.bias." in warning


CRITERION = """
criterion = nn.Linear(1, 1)
def compute_loss(model, batch): return (criterion(model(batch[0])) - batch[1]).square().mean()
"""
SECOND_OPTIMIZER = """
def on_run_before(model):
    global second
    second = torch.optim.Adam({}.parameters())
def on_backward_after(): second.step()
"""


def test_a_trained_tensor_outside_the_model_stops_the_first_step():
    code = "def build_optimizers(model):\n"
    code += "    return {'all': torch.optim.SGD([*model.parameters(), *criterion.parameters()])}"
    with pytest.raises(tl.UserError, match=r"shape \(1, 1\) that is not in the model"):
        train("run", write(CRITERION + code))
    assert summary("run")["step"] == 0


@pytest.mark.parametrize(
    ("trained", "message"), [("criterion", "not in the model"), ("model", "state of an optimizer")]
)
def test_an_optimizer_that_nothing_saves_stops_the_run(trained, message):
    with pytest.raises(tl.UserError, match=message):
        train("run", write(CRITERION + SECOND_OPTIMIZER.format(trained)))
    assert summary("run")["step"] == 1


def test_a_tensor_that_joins_the_optimizer_later_stops_the_run():
    code = "def on_epoch_after(optimizer):\n"
    code += "    optimizer.add_param_group({'params': torch.ones(2, 3).requires_grad_()})"
    with pytest.raises(tl.UserError, match=r"shape \(2, 3\)"):
        train("run", write(code))


def test_a_loss_with_parameters_that_nothing_trains_is_no_fault(capsys):
    assert warnings_of(capsys, CRITERION) == []


def test_an_optimizer_that_lives_for_one_step_is_no_fault(capsys):
    code = """
def on_forward_before():
    (x := torch.ones(1, requires_grad=True)).sum().backward()
    torch.optim.Adam([x]).step()
"""
    assert warnings_of(capsys, code) == []


@pytest.mark.parametrize(
    ("code", "way"),
    [
        ("def build_optimizer(model): ...", "build_optimizers(model)"),
        ("def configure_optimizers(): ...", "build_optimizers(model)"),
        ("def build_scheduler(optimizer): ...", "`scheduler` in the config"),
        ("def build_sampler(dataset): ...", "sample_weights"),
    ],
)
def test_a_function_that_is_never_called_stops_the_run_and_the_way_is_named(code, way):
    with pytest.raises(tl.UserError, match=f"never called.*{re.escape(way)}"):
        train("run", write(code))


def test_a_models_own_optimizer_is_passed_over_only_if_another_is_chosen():
    code = "class Net(nn.Linear):\n    def configure_optimizers(self): ...\n"
    recipe = write(code + "def layers(): return Net(8, 1)")
    with pytest.raises(tl.UserError, match="model's configure_optimizers.*optimizer.type"):
        train("run", recipe)
    assert summary(train("run", recipe, "--optimizer.type AdamW"))["status"] == "finished"


def test_a_helper_that_the_recipe_calls_or_imports_gets_none(capsys):
    code = """
from trainlib import build_scheduler
def build_optimizer(net): return tl.build_optimizer(net, type="SGD", lr=0.1)
def build_optimizers(model): return {"all": build_optimizer(model)}
"""
    assert warnings_of(capsys, code) == []


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def compute_loss(model, batch): return model(batch[0]).sum().detach()", "no gradient"),
        ("def compute_loss(model, batch): return torch.zeros((), requires_grad=True)", "No step"),
        ("def train_step(model, batch, optimizer): return compute_loss(model, batch)", "No step"),
    ],
)
def test_a_run_that_trains_nothing_does_not_finish(code, message):
    with pytest.raises(tl.UserError, match=message):
        train("run", write(code))
    assert summary("run")["status"] == "failed"


def test_a_model_with_its_own_idea_of_train_mode_keeps_it():
    code = """
class Net(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)[0].eval()
        return self

def layers(): return Net(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)), nn.Linear(8, 1)).train()
def on_step_before(model, log): log(dropout=model[0][1].training)
"""
    train("run", write(code))
    assert set(column("run", "dropout").values()) == {0}


def test_a_part_that_trains_is_in_train_mode_and_frozen_parts_and_norms_keep_their_mode():
    code = """
def layers():
    base = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.BatchNorm1d(8)).eval()
    teacher = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1)).eval().requires_grad_(False)
    return nn.Sequential(nn.Sequential(base, teacher, nn.BatchNorm1d(8).eval()), nn.Linear(8, 1))

def on_epoch_before(model, progress, log):
    base, teacher, norm = model[0]
    log(dropout=base[1].training, inner=base[2].training)
    log(teacher=teacher.training, norm=norm.training)
    if progress.epoch == 1:
        base.eval()
"""
    train("run", write(code))
    modes = {
        name: [*column("run", name).values()] for name in ("dropout", "inner", "teacher", "norm")
    }
    assert modes == {"dropout": [1, 1, 0], "inner": [1, 1, 0], "teacher": [0] * 3, "norm": [0] * 3}
