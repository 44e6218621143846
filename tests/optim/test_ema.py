import copy

import pytest
import torch
from torch import nn

import trainlib as tl
from tests.support import assert_equal


def test_the_average_follows_the_formula_for_weights_and_running_statistics():
    model = nn.BatchNorm1d(1)
    ema, weight, mean = tl.ModelEma(model, decay=0.9), 1.0, 0.0
    for _ in range(80):
        model(10 + torch.randn(64, 1))
        model.weight.data += 1
        ema.update()
        weight = 0.9 * weight + 0.1 * model.weight.item()
        mean = 0.9 * mean + 0.1 * model.running_mean.item()
    state = ema.state_dict()
    assert (state["weight"].item(), state["running_mean"].item()) == pytest.approx(
        (weight, mean), rel=1e-5
    )
    assert mean == pytest.approx(10, abs=0.1) and state["num_batches_tracked"] == 80


def test_the_model_gets_its_own_weights_back_even_after_an_error():
    model = nn.Linear(2, 2)
    first, ema = copy.deepcopy(model.state_dict()), tl.ModelEma(model, decay=0.5)
    model.weight.data += 1
    own = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyError), ema.applied():
        assert_equal(model.state_dict(), first)
        raise KeyError
    assert_equal(model.state_dict(), own)


def test_tied_weights_masks_and_half_precision():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)).bfloat16()
    model[1].weight = model[0].weight
    model.register_buffer("mask", torch.tensor(-torch.inf))
    model[0].weight.data.fill_(1)
    ema = tl.ModelEma(model, decay=0.999)
    model[0].weight.data.fill_(2)
    ema.update()
    state = ema.state_dict()
    assert state["0.weight"].item() == state["1.weight"].item() == pytest.approx(1.001)
    assert state["mask"] == -torch.inf
