import pytest
import torch

import trainlib as tl
from trainlib.loop.losses import split_result


def test_tensors_are_averaged_and_lists_add_their_means():
    x = torch.tensor([1.0, 3.0], requires_grad=True)
    terms = tl.sum_losses({"a": x, ("smooth", 0): [x * 2, torch.tensor(0.5)], "loss": x[0]})
    expected = {"a": 2, "smooth/0": 4.5, "loss/main": 1, "loss": 7.5}
    assert {name: value.item() for name, value in terms.items()} == expected
    terms["loss"].backward()
    assert x.grad.tolist() == [2.5, 1.5]


@pytest.mark.parametrize("value", [1.0, "x", None, [torch.ones(1), 2.0], {"a": torch.ones(1)}])
def test_other_values_raise_type_error(value):
    with pytest.raises(TypeError, match="'term'"):
        tl.sum_losses({"term": value})


@pytest.mark.parametrize(
    ("result", "message"),
    [({"mse": torch.ones(())}, "no 'loss'"), (1.0, "not float"), (None, "NoneType")],
)
def test_a_result_with_no_loss_is_named(result, message):
    with pytest.raises(tl.UserError, match=message):
        split_result(result)
