import copy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import trainlib as tl
from tests.support import assert_equal


def test_the_average_follows_the_formula_for_weights_and_running_statistics():
    model = nn.BatchNorm1d(1)
    ema, seen = tl.ModelEma(model, decay=0.9), []
    for _ in range(12):
        model(10 + torch.randn(64, 1))
        model.weight.data += 1
        ema.update()
        seen.append((model.weight.item(), model.running_mean.item()))
    expected = np.average(seen, axis=0, weights=0.9 ** np.arange(12)[::-1])
    state = ema.state_dict()
    assert [state["weight"].item(), state["running_mean"].item()] == pytest.approx(expected, 1e-5)
    assert state["num_batches_tracked"] == 12


def after(ema, *values):
    for value in values:
        ema.model.weight.data.fill_(value)
        ema.update()
    return ema.state_dict()["weight"].item()


def one_weight(decay=0.5):
    return tl.ModelEma(nn.Linear(1, 1, bias=False), decay=decay)


def test_a_saved_average_goes_on_with_its_count_and_loads_as_plain_weights():
    ema = one_weight()
    assert after(ema, 7) == 7
    tl.save_state("state", {"ema": ema})
    torch.save(ema.state_dict(), "ema.pt")
    tl.load_state("state", {"ema": (ours := one_weight())})
    (torchs := one_weight()).load_state_dict(torch.load("ema.pt"))
    assert after(ours, 0, 14) == after(torchs, 0, 14) == pytest.approx((7 + 0 + 4 * 14) / 7)

    one_weight().model.load_state_dict(ema.state_dict())
    save_file(ema.state_dict(), "ema.safetensors")
    for file in ("state/ema.safetensors", "ema.safetensors", "ema.pt"):
        tl.load_weights(model := one_weight().model, file)
        assert model.weight.item() == 7


def test_an_average_that_was_stored_with_no_count_goes_on_as_it_was():
    (ema := one_weight(0.75)).load_state_dict({"weight": torch.tensor([[8.0]])})
    assert after(ema, 4) == 0.75 * 8 + 0.25 * 4
    ema.reset()
    assert after(ema, 2) == 2


def test_the_model_gets_its_own_weights_back_even_after_an_error():
    model = nn.Linear(2, 2)
    first, ema = copy.deepcopy(model.state_dict()), tl.ModelEma(model, decay=0.5)
    model.weight.data += 1
    own = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyError), ema.applied():
        assert_equal(model.state_dict(), first)
        raise KeyError
    assert_equal(model.state_dict(), own)


def test_a_frozen_weight_is_left_out_until_it_trains_also_across_a_resume():
    def run(resume_at=None):
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        model.weight.requires_grad_(False)
        ema, seen = tl.ModelEma(model, decay=0.5), []
        for step in range(6):
            if step == resume_at:
                model = copy.deepcopy(model)
                model.weight.requires_grad_(False)
                state, ema = ema.state_dict(), tl.ModelEma(model, decay=0.5)
                ema.load_state_dict(state)
            is_a_copy = ema.state_dict()["weight"].data_ptr() != model.weight.data_ptr()
            assert is_a_copy == (step > 3)
            model.weight.requires_grad_(step >= 3)
            model(torch.ones(4)).sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            model.zero_grad()
            ema.update()
            seen.append(model.weight.detach().numpy().copy())
        return ema.state_dict()["weight"], np.average(seen, 0, 0.5 ** np.arange(6)[::-1])

    average, expected = run()
    np.testing.assert_allclose(average, expected, atol=1e-6)
    assert run(3)[0].equal(average) and run(5)[0].equal(average)


def test_tied_weights_masks_and_half_precision():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)).bfloat16()
    model[1].weight = model[0].weight
    model.register_buffer("mask", torch.tensor(-torch.inf))
    model[0].weight.data.fill_(1)
    ema = tl.ModelEma(model, decay=0.999)
    ema.load_state_dict(model.state_dict())
    model[0].weight.data.fill_(2)
    ema.update()
    state = ema.state_dict()
    assert state["0.weight"].item() == state["1.weight"].item() == pytest.approx(1.001)
    assert state["mask"] == -torch.inf
