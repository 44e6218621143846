"""Weights that train must not be stored in fp16."""

from pathlib import Path

import pytest
import torch
from torch import nn

import trainlib as tl
from tests.plain import write
from tests.support import assert_equal, summary, train, weights

RECIPES_OWN = """
def build_optimizers(model):
    return {"all": torch.optim.AdamW(model.parameters(), fused=True)}
"""
SINGLE = "def build_optimizers(model): return torch.optim.AdamW(model.parameters(), fused=True)"
BUILDERS = pytest.mark.parametrize(
    "builder", ["", RECIPES_OWN, SINGLE], ids=["config", "recipe", "single"]
)
HALF_BASE = """
def layers():
    return nn.Sequential(nn.Linear(8, 8).half(), nn.Linear(8, 1))

def compute_loss(model, batch):
    return nn.functional.mse_loss(model[1](model[0](batch[0].half()).float()), batch[1])

def on_step_before(model, progress):
    model[0].requires_grad_(progress.step >= 2)
"""


@BUILDERS
def test_a_model_in_fp16_is_refused_before_anything_is_written(builder):
    code = "def layers(): return nn.Linear(8, 1).half()\n"
    code += "def compute_loss(model, batch): return model(batch[0].half()).float().mean()\n"
    with pytest.raises(tl.UserError, match=r"fp16.*model\.float\(\)"):
        train("run", write(code + builder))
    assert not Path("run").exists()


@BUILDERS
def test_a_part_in_fp16_stops_the_run_only_once_it_is_thawed(builder):
    options = write(HALF_BASE + builder)
    assert summary(train("frozen", options, "--train.max_steps 2"))["status"] == "finished"
    assert weights("frozen")["0.weight"].dtype == torch.float16
    with pytest.raises(tl.UserError, match="must not be fp16"):
        train("thawed", options, "--train.max_steps 3")


def test_a_part_in_fp16_is_refused_before_its_first_update():
    model = nn.Sequential(nn.Linear(2, 2).half(), nn.Linear(2, 1))
    optimizer = tl.build_optimizer(model, type="AdamW", lr=0.1)
    before = model[0].weight.detach().clone()
    model[1](model[0](torch.ones(2).half()).float()).backward()
    with pytest.raises(tl.UserError, match="must not be fp16"):
        optimizer.step()
    assert_equal(model[0].weight.detach(), before)


def test_weights_in_bf16_train():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    optimizer = tl.build_optimizer(model, type="SGD", lr=0.25)
    model(torch.ones(1).bfloat16()).backward()
    optimizer.step()
    assert model.weight.item() == 0.75
