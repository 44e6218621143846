import pytest
import torch

from trainlib.data.nested import to_device


def test_on_mps_float64_becomes_float32(monkeypatch):
    to = torch.Tensor.to
    mps = torch.device("mps")

    def like_mps(tensor, target, **_):
        assert target != mps or tensor.dtype != torch.float64
        return tensor if target == mps else to(tensor, target)

    monkeypatch.setattr(torch.Tensor, "to", like_mps)
    moved = to_device(torch.utils.data.default_collate([{"x": 0.5, "n": 1}]), mps)
    assert (moved["x"].dtype, moved["n"].dtype) == (torch.float32, torch.int64)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_is_moved_though_it_has_no_strides():
    ragged = torch.nested.nested_tensor([torch.ones(2), torch.zeros(1)])
    moved = to_device({"x": ragged}, torch.device("cpu"))
    assert [row.tolist() for row in moved["x"].unbind()] == [[1, 1], [0]]


def test_an_output_of_transformers_is_moved_though_it_refuses_update():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    given = outputs.CausalLMOutput(logits=torch.ones(2))
    moved = to_device(given, torch.device("meta"))
    assert moved.logits.is_meta and moved["logits"].is_meta and given.logits.is_cpu
