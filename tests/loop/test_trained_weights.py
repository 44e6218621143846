"""On the CPU, a validation copies a large trained weight only if something writes to it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import trainlib as tl
from tests.loop.test_frozen_base import SHAPE, WRITES, Copies, validate
from tests.support import assert_equal
from trainlib.loop.model_state import ModelState

MORE_WRITES = WRITES | {"NumPy": lambda weight: weight.detach().numpy().fill(0)}


def trained_model():
    return nn.Sequential(nn.Linear(*SHAPE[::-1]), nn.Linear(SHAPE[0], 1))


class EagerCopies(Copies):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if "lazy_clone" in str(function):
            return function(*arguments)
        return super().__torch_dispatch__(function, types, arguments, options)


def test_reading_makes_no_copy(accelerator):
    model = trained_model()
    address = model[0].weight.data_ptr()
    with EagerCopies() as copies:
        validate(model, accelerator)
    assert copies.count == 0
    assert model[0].weight.data_ptr() == address  # A deferred copy would have moved it.


@pytest.mark.parametrize("write", MORE_WRITES.values(), ids=MORE_WRITES)
def test_a_write_that_only_a_later_validation_makes_leaves_no_trace(write, accelerator):
    model = trained_model()
    before, undisturbed = copy.deepcopy(model.state_dict()), validate(model, accelerator)
    assert validate(model, accelerator, write) != undisturbed
    assert_equal(model.state_dict(), before)


@pytest.mark.parametrize("view_of", [torch.detach, lambda weight: weight.detach().numpy()])
def test_an_earlier_view_is_put_back_and_still_follows_the_weight(view_of, accelerator):
    model = trained_model()
    before, view = model[0].weight.clone(), view_of(model[0].weight)
    validate(model, accelerator, lambda _: view.__setitem__(0, 5))
    assert_equal(model[0].weight, before)
    nn.init.ones_(model[0].weight)
    assert view.min() == view.max() == 1


def test_a_weight_in_shared_memory_is_put_back_and_stays_shared(accelerator):
    model = trained_model().share_memory()
    before = model[0].weight.clone()
    validate(model, accelerator, torch.zero_)
    assert model[0].weight.equal(before) and model[0].weight.is_shared()


def test_a_validation_inside_another_look_does_not_hide_an_earlier_write(accelerator):
    model = trained_model()
    before = model[0].weight.clone()
    with ModelState(model) as snapshot:
        model[0].weight.data.zero_()
        validate(model, accelerator)
        snapshot.restore()
    assert_equal(model[0].weight, before)


def test_a_weights_memory_can_be_resized_after_a_validation(accelerator):
    model = trained_model()
    validate(model, accelerator)
    assert model[0].weight.data.resize_(2, *SHAPE).fill_(1).min() == 1


def test_a_write_of_the_last_hook_is_undone_if_the_validation_then_fails(accelerator):
    model, hooks = trained_model(), tl.Hooks()
    before = model[0].weight.clone()
    hooks.on("eval:after")(lambda: model[0].weight.data.zero_().missing)
    with pytest.raises(AttributeError):
        tl.evaluate(model, [torch.ones(2, SHAPE[1])], accelerator, hooks=hooks)
    assert_equal(model[0].weight, before)


def test_a_fused_step_after_a_validation_is_that_of_a_plain_loop(accelerator):
    plain = trained_model()
    validated = copy.deepcopy(plain)
    for model in (plain, validated):
        model(torch.ones(SHAPE[1])).backward()
        if model is validated:
            tl.predict(model, [torch.ones(2, SHAPE[1])], accelerator)
        torch.optim.AdamW(model.parameters(), fused=True).step()
    assert_equal(validated.state_dict(), plain.state_dict())


def test_an_lstms_weights_stay_where_they_are(accelerator):
    model = nn.LSTM(128, 128)
    view = np.from_dlpack(model.weight_hh_l0.detach())
    batches = [torch.ones(3, 2, 128)]
    tl.evaluate(model, batches, accelerator, compute_loss=lambda m, x: m(x)[0].mean())
    assert view.ctypes.data == model.weight_hh_l0.data_ptr()


def test_predictions_are_detached_though_predict_turns_gradients_on(accelerator):
    def predict(model, x):
        torch.set_grad_enabled(True)
        return {"y": model(x)}

    outputs = tl.predict(nn.Linear(4, 1), [torch.ones(2, 4)], accelerator, predict_fn=predict)
    assert not outputs["y"].requires_grad
