"""Warnings and stops for what would otherwise go wrong in silence."""

import pytest

from tests.plain import write
from tests.support import summary, train, train_forked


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
    assert train_forked("run", write(""), processes=2)[1].count("Resuming at step 5") == 1


def test_a_gradient_that_no_optimizer_takes_is_named_once(capsys):
    code = "def build_optimizers(model): return {'head': torch.optim.SGD(model[2].parameters())}"
    (warning,) = warnings_of(capsys, code)
    assert "no optimizer holds them, so they do not train: 0.weight, 0.bias." in warning


SECOND_OPTIMIZER = """
def on_run_before(model):
    global second
    second = torch.optim.{}(model[0].parameters())

def on_backward_after():
    second.step()
"""


@pytest.mark.parametrize("kind", ["Adam", "SGD"])
def test_an_optimizer_that_is_not_saved_is_named_once(capsys, kind):
    (warning,) = warnings_of(capsys, SECOND_OPTIMIZER.format(kind))
    assert f"({kind}) steps but is not saved" in warning and "build_optimizers" in warning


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
        (
            "class Net(nn.Linear):\n    def configure_optimizers(self): ...\n"
            "def layers(): return Net(8, 1)",
            "model's configure_optimizers",
        ),
    ],
)
def test_a_function_that_is_never_called_gets_a_warning_that_names_the_way(capsys, code, way):
    (warning,) = warnings_of(capsys, code)
    assert "is never called" in warning and way in warning


def test_a_helper_that_the_recipe_calls_or_imports_gets_none(capsys):
    code = """
from trainlib import build_scheduler
def build_optimizer(net): return tl.build_optimizer(net, type="SGD", lr=0.1)
def build_optimizers(model): return {"all": build_optimizer(model)}
"""
    assert warnings_of(capsys, code) == []


def test_dropout_that_is_off_in_a_part_that_trains_is_pointed_out(capsys):
    code = """
def layers():
    base = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1)).eval()
    teacher = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1)).eval().requires_grad_(False)
    return nn.Sequential(nn.Sequential(base, teacher, nn.BatchNorm1d(8).eval()), nn.Linear(8, 1))
"""
    (warning,) = warnings_of(capsys, code)
    assert "dropout off" in warning and warning.endswith(": 0.0")


def test_an_average_that_stays_untrained_is_pointed_out(capsys):
    (warning,) = warnings_of(capsys, "", "--train.ema_decay 0.99")
    assert "still 89% the first weights after all 12 steps" in warning
    assert warnings_of(capsys, "", "--train.ema_decay 0.58 --resume never") == []


def test_a_tensor_that_trains_outside_the_saved_modules_is_named_once(capsys):
    code = """
def on_run_before(optimizer):
    optimizer.add_param_group({"params": torch.ones(2, 3, requires_grad=True)})
"""
    (warning,) = warnings_of(capsys, code)
    assert "no saved module has" in warning and "(2, 3)" in warning


def test_an_lr_that_is_set_by_hand_and_then_lost_is_pointed_out(capsys):
    code = "def on_{}_before(optimizer): optimizer.param_groups[0]['lr'] = 0.5"
    (warning,) = warnings_of(capsys, code.format("epoch"))
    assert "replaced it after one step" in warning and "set_lr" in warning
    assert warnings_of(capsys, code.format("step"), "--resume never") == []
