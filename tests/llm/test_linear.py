"""The lean layers give what peft's own give in fp32."""

import copy

import peft
import pytest
import torch
from torch import nn

from trainlib.llm import linear


def adapted(dtype):
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.Linear(8, 4)).to(dtype)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["0", "2"], init_lora_weights=False)
    return peft.get_peft_model(base, config)


def results(model, inputs):
    outputs = model(inputs)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return [outputs.float(), *torch.autograd.grad(outputs.float().square().sum(), trained)]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 1e-6), (torch.float16, 5e-3)])
def test_outputs_and_gradients_are_pefts(dtype, rounding, backend):
    model, inputs = adapted(dtype), torch.randn(2, 3, 8).to(dtype)
    expected = results(copy.deepcopy(model).float(), inputs.float())
    linear.make_lean(model)
    if backend:
        model = torch.compile(model, backend=backend, fullgraph=True)
    for got, right in zip(results(model, inputs), expected, strict=True):
        assert (got - right).norm() < rounding * right.norm()


def test_no_converted_copy_is_kept_for_the_backward_pass():
    linear.make_lean(model := adapted(torch.float16))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        model(torch.randn(5, 8).half())
    assert kept and all(each.dtype == torch.float16 or 2 in each.shape for each in kept)


def test_a_copy_uses_its_own_weights_and_can_turn_its_adapter_off():
    plain, inputs = adapted(torch.float32), torch.randn(5, 8)
    linear.make_lean(model := copy.deepcopy(plain))
    twin = copy.deepcopy(model)
    nn.init.zeros_(model.base_model.model[3].weight)
    with twin.disable_adapter(), plain.disable_adapter():
        torch.testing.assert_close(twin(inputs), plain(inputs))
