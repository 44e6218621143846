import torch

from trainlib.data.nests import to_device


def test_on_mps_float64_becomes_float32(monkeypatch):
    to = torch.Tensor.to
    mps = torch.device("mps")

    def like_mps(tensor, target):
        assert target != mps or tensor.dtype != torch.float64
        return tensor if target == mps else to(tensor, target)

    monkeypatch.setattr(torch.Tensor, "to", like_mps)
    moved = to_device(torch.utils.data.default_collate([{"x": 0.5, "n": 1}]), mps)
    assert (moved["x"].dtype, moved["n"].dtype) == (torch.float32, torch.int64)
