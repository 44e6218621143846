"""A validation copies a large frozen weight only if something is about to write to it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import trainlib as tl
from tests.support import assert_equal
from trainlib.loop.model_state import read_only_eval

SHAPE = 256, 128
WRITES = {
    "in place": lambda weight: weight.mul_(2),
    "an operator": lambda weight: weight.__iadd__(1),
    "one entry through data": lambda weight: weight.data[5, 7].add_(1),
    "an index": lambda weight: weight.__setitem__(3, 0),
    "a view": lambda weight: weight.T[0].zero_(),
    "a part": lambda weight: weight.chunk(2)[1].zero_(),
    "other memory": lambda weight: setattr(weight, "data", torch.zeros(SHAPE)),
    "out": lambda weight: torch.add(weight, 1, out=weight),
    "linear's out": lambda weight: F.linear(torch.eye(256), torch.eye(128, 256), out=weight),
    "an initializer": nn.init.normal_,
    "a list": lambda weight: torch._foreach_add_([weight], 1),
    "a renormed embedding": lambda weight: F.embedding(torch.tensor([1]), weight, max_norm=0.1),
    "NumPy": lambda weight: weight.numpy().fill(0),
}


def frozen_model():
    return nn.Sequential(nn.Linear(*SHAPE[::-1]).requires_grad_(False), nn.Linear(SHAPE[0], 1))


def validate(model, accelerator, also=lambda weight: None):
    def compute_loss(model, batch):
        also(model[0].weight)
        return model(batch).mean()

    return tl.evaluate(model, [torch.ones(2, SHAPE[1])], accelerator, compute_loss=compute_loss)


class Copies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        is_copy = "copy" in str(function) or "clone" in str(function)
        self.count += is_copy and result.shape == SHAPE
        return result


def test_reading_makes_no_copy_with_an_ema_either(accelerator):
    model = frozen_model()
    expected = model(torch.ones(2, SHAPE[1])).mean().item()
    with Copies() as copies, tl.ModelEma(model, decay=0.9).applied(), read_only_eval(model):
        assert validate(model, accelerator)["loss"] == pytest.approx(expected)
    assert copies.count == 0
    with Copies() as copies:
        validate(model, accelerator, WRITES["in place"])
    assert copies.count > 0


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_leaves_no_trace(write, accelerator):
    model = frozen_model()
    before, undisturbed = copy.deepcopy(model.state_dict()), validate(model, accelerator)
    assert validate(model, accelerator, write) != undisturbed
    assert_equal(model.state_dict(), before)
    assert type(model[0].weight) is nn.Parameter


class Marked(torch.Tensor):
    pass


def test_an_inputs_class_passes_through():
    with read_only_eval(model := frozen_model()):
        assert type(model[0](torch.ones(SHAPE[1]).as_subclass(Marked))) is Marked


def test_the_weight_and_its_copies_are_plain_parameters_after_an_error(accelerator):
    model, copies = frozen_model(), []
    with pytest.raises(ZeroDivisionError):
        validate(model, accelerator, lambda weight: copies.append(copy.deepcopy(weight)) or 1 / 0)
    assert type(model[0].weight) is type(copies[0]) is nn.Parameter


@pytest.mark.slow
def test_a_compiled_model_validates_in_one_graph(accelerator):
    model = frozen_model()
    expected = validate(model, accelerator)
    model.compile(backend="aot_eager", fullgraph=True)
    assert validate(model, accelerator) == expected
